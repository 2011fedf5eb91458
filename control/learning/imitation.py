"""Learns a policy that does what a recorded driver did."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ae.feed import Indices, hold_out
from ...data.budget import Budget
from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError
from ...data.progress import Progress
from ..policy import Policy
from ..settings import ImitationSettings
from .demos import Recorded

_FEWEST = 20
_CHECK_EVERY = 100
_WEIGHT_DECAY = 0.1


class Errors(NamedTuple):
    """For each of the env's action axes, on held-out frames: the mean absolute error, or the share of wrong classes."""

    policy: list[float]
    constant: list[float]


def imitate(
    recorded: Recorded, heeded: Tensor, actions: ActionMap, settings: ImitationSettings, budget: Budget, seed: int
) -> tuple[Policy, Errors]:
    """The policy uses only the `heeded` inputs. The constant to beat is the mean action, or the commonest class."""
    usable = np.flatnonzero(np.isfinite(recorded.choices).all(1))
    if len(usable) < _FEWEST:
        raise LatentpilotError(f"Only {len(usable)} frames have an action. Record more; a few thousand are usual.")
    rng = np.random.default_rng(seed)

    def split(rows: Indices) -> list[Indices]:
        episode = np.unique(recorded.episode[rows], return_inverse=True)[1]
        return [rows[part] for part in hold_out(episode, max(settings.held_out, 1e-6), rng)]

    # The frames that choose when to stop are not those that are reported.
    rest, held = split(usable)
    train, check = split(rest)
    inputs, choices = torch.from_numpy(recorded.inputs), torch.from_numpy(recorded.choices)
    torch.manual_seed(seed)
    widths = [inputs.shape[1], *settings.hidden, sum(actions.classes) or actions.axes]
    linears = [nn.Linear(*pair) for pair in pairwise(widths)]
    linears[0].weight.data.mul_(heeded)
    network = nn.Sequential(*[module for linear in linears for module in (linear, nn.ReLU())][:-1])
    optimiser = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)

    def loss(rows: Indices, noise: float) -> Tensor:
        outputs, wanted = network((inputs[rows] + noise * torch.randn(len(rows), widths[0])) * heeded), choices[rows]
        if not actions.classes:
            return F.smooth_l1_loss(outputs, wanted, beta=0.2)
        pairs = zip(outputs.split(actions.classes, 1), wanted.long().unbind(1), strict=True)
        return torch.stack([F.cross_entropy(*pair) for pair in pairs]).sum()

    def snapshot() -> Policy:
        layers = [(linear.weight, linear.bias) for linear in linears]
        return Policy(layers, "relu", "argmax" if actions.classes else "clip", actions.classes)

    best, policy, steps = np.inf, snapshot(), 0
    with Progress("imitate") as progress:
        while not (steps and budget.over(steps)):
            optimiser.param_groups[0]["lr"] = settings.learning_rate * (1 - budget.used(steps))
            optimiser.zero_grad()
            loss(rng.choice(train, settings.batch_size), settings.noise).backward()
            optimiser.step()
            steps += 1
            if steps % _CHECK_EVERY == 0 or budget.over(steps):
                with torch.no_grad():
                    now = float(loss(check, 0))
                best, policy = (now, snapshot()) if now < best else (best, policy)
                progress.update(budget.used(steps), f"{steps:,} steps, check loss {best:.4f}")
    if not np.isfinite(best):
        raise LatentpilotError("The loss is no longer a number. Try a lower imitation.learning_rate.")

    def in_env(rows: Tensor) -> np.ndarray:
        return np.array([np.ravel(actions.to_env(row)) for row in rows.numpy()], float)

    truth, seen = in_env(choices[held]), in_env(choices[rest])
    guesses = in_env(policy(inputs[held], policy.initial_memory(len(held)))[0])
    constant = torch.from_numpy(seen).mode(0).values.numpy() if actions.classes else seen.mean(0)
    misses = (truth != guess if actions.classes else np.abs(truth - guess) for guess in (guesses, constant))
    return policy, Errors(*(miss.mean(0).tolist() for miss in misses))
