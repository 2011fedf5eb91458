"""Learns a policy that does what a recorded driver did."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ...ae.training.loader import Indices, hold_out
from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import Progress
from ..agent.policy import Policy
from ..config.settings import ImitationSettings
from .demos import Recorded

_FEWEST = 20
_CHECK_EVERY, _CHECK_ROWS = 100, 256
_WEIGHT_DECAY = 0.1


class Errors(NamedTuple):
    """For each of the env's action axes, on held-out frames: the mean absolute error, or the share of wrong classes."""

    policy: list[float]
    constant: list[float]


def repeats_itself(choices: NDArray[np.float32]) -> bool:
    """Whether the last action foretells the next. A policy that saw it would then learn that, and nothing else."""
    pairs = np.stack([choices[:-1], choices[1:]])
    pairs = pairs[:, np.isfinite(pairs).all((0, 2))]
    if not pairs.size:
        return True
    return bool((np.square(pairs[1] - pairs[0]).mean(0) < pairs[0].var(0)).any())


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
    fit = partial(_fit, inputs, choices, heeded, actions, settings, seed)
    policy, best_steps = fit(train, Budget(settings.steps, budget.seconds_left / 2), check)

    def in_env(rows: Tensor) -> np.ndarray:
        return np.array([np.ravel(actions.to_env(row)) for row in rows.numpy()], float)

    truth, seen = in_env(choices[held]), in_env(choices[rest])
    guesses = in_env(policy(inputs[held], policy.initial_memory(len(held)))[0])
    constant = torch.from_numpy(seen).mode(0).values.numpy() if actions.classes else seen.mean(0)
    misses = (truth != guess if actions.classes else np.abs(truth - guess) for guess in (guesses, constant))
    errors = Errors(*(miss.mean(0).tolist() for miss in misses))
    # Recordings are scarce, so the agent itself learns from all of them, for as long as proved best. That
    # takes twice the steps, as the rate now falls to zero within them.
    final, _ = fit(usable, Budget(min(2 * best_steps, settings.steps), budget.seconds_left), None)
    return policy if stop_requested() else final, errors


def _fit(
    inputs: Tensor,
    choices: Tensor,
    heeded: Tensor,
    actions: ActionMap,
    settings: ImitationSettings,
    seed: int,
    train: Indices,
    budget: Budget,
    check: Indices | None,
) -> tuple[Policy, int]:
    """The policy that was best on `check` or else the last one, with its steps."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    widths = [inputs.shape[1], *settings.hidden, sum(actions.classes) or actions.axes]
    linears = [nn.Linear(*pair) for pair in pairwise(widths)]
    linears[0].weight.data.mul_(heeded)
    network = nn.Sequential(*[module for linear in linears for module in (linear, nn.ReLU())][:-1])
    optimiser = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)

    def loss(rows: Indices, noise: float) -> Tensor:
        outputs, wanted = network((inputs[rows] + noise * torch.randn(len(rows), widths[0])) * heeded), choices[rows]
        if not actions.classes:
            # Where a driver flicks between extremes, a machine with inertia follows their mean, not their median.
            return F.mse_loss(outputs, wanted)
        pairs = zip(outputs.split(actions.classes, 1), wanted.long().unbind(1), strict=True)
        return torch.stack([F.cross_entropy(*pair) for pair in pairs]).sum()

    def snapshot() -> Policy:
        layers = [(linear.weight, linear.bias) for linear in linears]
        return Policy(layers, "relu", "argmax" if actions.classes else "clip", actions.classes)

    best, kept, steps, over = np.inf, (snapshot(), 0), 0, False
    with Progress("imitate") as progress:
        while not over:
            optimiser.param_groups[0]["lr"] = settings.learning_rate * (1 - budget.used(steps))
            optimiser.zero_grad()
            loss(rng.choice(train, settings.batch_size), settings.noise).backward()
            optimiser.step()
            steps += 1
            over = budget.over(steps)
            if steps % _CHECK_EVERY == 0 or over:
                with torch.no_grad():
                    now = float(loss(train[:_CHECK_ROWS] if check is None else check, 0))
                if now < best or check is None:
                    best, kept = now, (snapshot(), steps)
                progress.update(budget.used(steps), f"{steps:,} steps, loss {best:.4f}")
    if not np.isfinite(best):
        raise LatentpilotError("The loss is no longer a number. Try a lower imitation.learning_rate.")
    return kept
