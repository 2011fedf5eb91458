"""Every setting, with its default."""

from typing import Literal

from ...ae.settings import AeSettings
from ...data.envs.recipe import Recipe
from ...data.system.stored import Count, Fraction, Natural, NonNegative, Positive, Record

Activation = Literal["relu", "tanh"]
Algo = Literal["sac", "td3", "ddpg", "tqc", "dqn", "ppo", "a2c", "recurrent-ppo"]
Strategy = Literal["future", "final", "episode"]


def section_name(algo: Algo) -> str:
    """The table of settings that an algorithm reads."""
    return {"tqc": "sac", "ddpg": "td3", "recurrent-ppo": "ppo"}.get(algo, algo)


class CollectSettings(Record, frozen=True):
    frames: Count = 5000


class AgentSettings(Record, frozen=True):
    # None is SAC for continuous actions. For discrete ones it is PPO, or DQN where a replay is needed.
    algo: Algo | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    history: Count = 2
    sde: bool = False
    # In real time, the size of the smooth noise on continuous actions, which span -1..1.
    realtime_noise: NonNegative = 0.5
    her: bool = False
    her_strategy: Strategy = "future"
    # Shares of each batch: with a relabelled goal, and from the demonstrations.
    her_share: Fraction = 0.8
    demo_share: Fraction = 0.25
    # The learning rate falls to this share of itself over the second half of the budget.
    final_rate: Fraction = 0.1
    evaluations: Count = 4
    eval_episodes: Count = 8
    checkpoint_seconds: Positive = 30.0


class ReplaySettings(Record, frozen=True):
    """What the algorithms that learn from a replay share."""

    hidden: tuple[Count, ...] = (128, 128)
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    gamma: Fraction = 0.98
    tau: Fraction = 0.01
    n_steps: Count = 3
    updates_per_step: Positive = 1.0
    learning_starts: Natural = 500
    buffer_size: Count = 1_000_000
    # None brings rewards in any unit to about 1.
    reward_scale: Positive | None = None


class SacSettings(ReplaySettings, frozen=True):
    layer_norm: bool = True
    initial_entropy_weight: Positive = 0.1
    # None is minus the number of action axes.
    target_entropy: float | None = None


class Td3Settings(ReplaySettings, frozen=True):
    layer_norm: bool = True
    noise: NonNegative = 0.3


class DqnSettings(ReplaySettings, frozen=True):
    # The share of random actions falls from 1 to `final_random` over this share of the budget.
    exploration: Positive = 0.2
    final_random: Fraction = 0.05


class A2cSettings(Record, frozen=True):
    hidden: tuple[Count, ...] = (128, 128)
    activation: Activation = "tanh"
    rollout: Count = 32
    learning_rate: Positive = 7e-4
    gamma: Fraction = 0.95
    gae_lambda: Fraction = 0.9
    entropy_weight: NonNegative = 0.0
    value_weight: NonNegative = 0.5
    max_grad_norm: Positive = 0.5


class ImitationSettings(Record, frozen=True):
    hidden: tuple[Count, ...] = (256, 256)
    steps: Count = 4000
    batch_size: Count = 128
    learning_rate: Positive = 2e-3
    # Added to the inputs in training, in their standard deviations.
    noise: NonNegative = 0.3
    held_out: Fraction = 0.15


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
    lstm_size: Count = 64
    value_weight: NonNegative = 0.5
    max_grad_norm: Positive = 0.5


class RunSettings(Record, frozen=True):
    """The most that `run` gives to its first two stages, as shares of its minutes."""

    collect_share: Fraction = 0.08
    ae_share: Fraction = 0.12
    # The autoencoder's steps in a run that has only a step budget, which must not depend on the clock.
    ae_steps: Count = 1500
    # The most encoders that one agent learns on. Each but the first is a refresh, and takes half as long.
    rounds: Count = 4
    # A round begins when the agent's frames are rebuilt this many dB worse than the encoder's own.
    drift_db: float | Literal["always"] = 1.0
    # Disk for the replay's frames, from which a refresh encodes it again. Rows whose frames are gone go too.
    frames_mb: Count = 8000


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
    td3: Td3Settings = Td3Settings()
    dqn: DqnSettings = DqnSettings()
    ppo: PpoSettings = PpoSettings()
    a2c: A2cSettings = A2cSettings()
    imitation: ImitationSettings = ImitationSettings()
    run: RunSettings = RunSettings()
