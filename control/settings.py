"""Every setting, with its default."""

from typing import Literal

from ..ae.settings import AeSettings
from ..data.envs.recipe import Recipe
from ..data.stored import Count, Fraction, Natural, NonNegative, Positive, Record

Activation = Literal["relu", "tanh"]


class CollectSettings(Record, frozen=True):
    frames: Count = 5000


class AgentSettings(Record, frozen=True):
    # None is SAC for continuous actions and PPO for discrete ones.
    algo: Literal["sac", "ppo"] | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    history: Count = 2
    # The learning rate falls to this share of itself over the second half of the budget.
    final_rate: Fraction = 0.1
    evaluations: Count = 4
    eval_episodes: Count = 8


class SacSettings(Record, frozen=True):
    hidden: tuple[Count, ...] = (128, 128)
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    gamma: Fraction = 0.98
    tau: Fraction = 0.01
    n_steps: Count = 3
    updates_per_step: Positive = 1.0
    learning_starts: Natural = 500
    buffer_size: Count = 1_000_000
    layer_norm: bool = True
    reward_scale: Positive = 1.0
    initial_entropy_weight: Positive = 0.1
    # None is minus the number of action axes.
    target_entropy: float | None = None


class PpoSettings(Record, frozen=True):
    hidden: tuple[Count, ...] = (128, 128)
    activation: Activation = "tanh"
    # Decisions between updates, over all workers.
    rollout: Count = 1024
    batch_size: Count = 128
    epochs: Count = 10
    learning_rate: Positive = 7e-4
    gamma: Fraction = 0.98
    gae_lambda: Fraction = 0.9
    clip_range: Positive = 0.2
    entropy_weight: NonNegative = 0.003
    value_weight: NonNegative = 0.5
    max_grad_norm: Positive = 0.5


class RunSettings(Record, frozen=True):
    """The most that `run` gives to its first two stages, as shares of its minutes."""

    collect_share: Fraction = 0.08
    ae_share: Fraction = 0.12
    # The autoencoder's steps in a run that has only a step budget, which must not depend on the clock.
    ae_steps: Count = 1500


class Settings(Record, frozen=True):
    env: Recipe
    preset: bool = True
    # Whether collect, train-agent and run first try the env for fatal faults.
    checks: bool = True
    workers: Count | None = None
    collect: CollectSettings = CollectSettings()
    ae: AeSettings = AeSettings()
    agent: AgentSettings = AgentSettings()
    sac: SacSettings = SacSettings()
    ppo: PpoSettings = PpoSettings()
    run: RunSettings = RunSettings()
