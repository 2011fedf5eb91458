"""Trains an imitator, and measures it on frames that it has not learned from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ae.training.loader import hold_out
from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, stop_requested
from ..agent.policy import Policy
from ..config.settings import ImitationSettings
from ..learners.imitation import ImitationLearner, examples
from ..replay.replay import Replay, Rows
from .collector import Collector
from .loop import Trainer
from .schedule import EvalSchedule

_FEWEST = 20
_CHECK_EVERY = 100


class Errors(NamedTuple):
    """For each of the env's action axes, on held-out frames: the mean absolute error, or the share of wrong classes."""

    policy: list[float]
    constant: list[float]


def repeats_itself(choices: NDArray[np.float32]) -> bool:
    """Whether the last action foretells the next. A policy that saw it would then learn that, and nothing else."""
    return bool((np.square(np.diff(choices, axis=0)).mean(0) < choices.var(0)).any())


class _ImitationTrainer(Trainer):
    """Its score is minus the loss on `check`."""

    learner: ImitationLearner

    def __init__(self, replay: Replay, learner: ImitationLearner, budget: Budget, stages: int, check: Rows) -> None:
        collector = Collector()
        super().__init__(collector, replay, learner, EvalSchedule(budget, collector, stages))
        self._check, self.kept = examples(replay, check), learner.policy()

    @torch.no_grad()
    def evaluate(self) -> Sequence[float]:
        return [-float(self.learner.loss(*self._check))]

    def keep(self) -> None:
        self.kept = self.learner.policy()

    def status(self) -> str:
        return "" if self.best.score is None else f", loss {-self.best.score:.4f}"


def imitate(
    replay: Replay, actions: ActionMap, settings: ImitationSettings, budget: Budget, seed: int
) -> tuple[Policy, Errors]:
    """The constant to beat is the mean action, or the commonest class."""
    if len(replay) < _FEWEST:
        raise LatentpilotError(f"Only {len(replay)} frames have an action. Record more; a few thousand are usual.")
    assert replay.policy_input
    every, rng = np.arange(len(replay)), np.random.default_rng(seed)
    heeded = ~(replay.policy_input.from_action & repeats_itself(replay.actions[replay.reached()]))

    def split(rows: Rows) -> list[Rows]:
        episode = np.unique(replay.episode[replay.reached(rows)], return_inverse=True)[1]
        return [rows[part] for part in hold_out(episode, max(settings.held_out, 1e-6), rng)]

    def fit(rows: Rows, share: Budget, stages: int) -> _ImitationTrainer:
        trainer = _ImitationTrainer(
            replay, ImitationLearner(rows, heeded, actions, settings, seed), share, stages, check
        )
        try:
            trainer.run("imitate")
        except FloatingPointError:
            raise LatentpilotError("The loss is no longer a number. Try a lower imitation.learning_rate.") from None
        return trainer

    def in_env(choices: Tensor) -> np.ndarray:
        return np.array([np.ravel(actions.to_env(choice)) for choice in choices.numpy()], float)

    # The frames that choose when to stop are not those that are reported.
    rest, held = split(every)
    train, check = split(rest)
    trial = fit(train, Budget(settings.steps, budget.seconds_left / 2), math.ceil(settings.steps / _CHECK_EVERY))
    (inputs, choices), seen = examples(replay, held), in_env(examples(replay, rest)[1])
    truth, guesses = in_env(choices), in_env(trial.kept(inputs, trial.kept.initial_memory(len(held)))[0])
    constant = torch.from_numpy(seen).mode(0).values.numpy() if actions.classes else seen.mean(0)
    misses = (truth != guess if actions.classes else np.abs(truth - guess) for guess in (guesses, constant))
    errors = Errors(*(miss.mean(0).tolist() for miss in misses))
    # Recordings are scarce, so the agent itself learns from all of them, for as long as proved best. That
    # takes twice the steps, as the rate now falls to zero within them.
    final = fit(every, Budget(min(2 * (trial.best.steps or 1), settings.steps), budget.seconds_left), 1)
    return (trial if stop_requested() else final).kept, errors
