"""An env and the way that it is played, as data."""

from typing import Any, Literal

from ..spec import Layout
from ..system.stored import Count, Natural, NonNegative, Positive, Record

# They only say when to give up, so a resumed run may change them.
TIMEOUTS = "timeout", "stall_seconds", "frozen_seconds"
TRAINING_ONLY = "env.patience", "env.cut", "env.reward_cap", "env.endless"


class Recipe(Record, frozen=True):
    """Everything needed to build the same env for collection, training and evaluation: the `env.*` settings."""

    # A Gymnasium id, module:id, or file.py:Class.
    id: str
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    max_episode_steps: Count | None = None
    # Numbers to set on the unwrapped env, by dotted path, for options that its constructor lacks.
    attributes: dict[str, int | float] = {}  # noqa: RUF012
    layout: Layout | None = None
    # The agent's inputs, by key: only these, and never those. "render" and "info/NAME" must be asked for.
    observe: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    repeat: Count = 1
    # Each episode opens with 1 to this many steps of action 0.
    noops: Natural = 0
    # Whether frames are those of SB3's AtariWrapper. `repeat` is its skip.
    atari: bool = False
    # Each camera gives its frames of this many decisions.
    stack: Count = 1
    # The method with which the env draws its observation inside `step`. It is skipped on repeated steps.
    draw_method: str | None = None
    # Env action = clip(matrix @ agent action), with the agent's action in -1..1.
    action_matrix: tuple[tuple[float, ...], ...] | None = None
    action_bound: Positive | None = None
    # Seconds that one reset or step may take.
    timeout: Positive = 60.0
    # In training only: cut an episode after this many decisions without a positive reward.
    patience: Natural = 0
    # In training only: cut an episode after this many decisions, so that the same steps see more starts.
    cut: Natural = 0
    # In training only: the most that one decision is paid, where haste would be worth more than it is in the score.
    reward_cap: Positive | None = None
    # In training only: count every end as a time-out, for tasks in which finishing should not look like dying.
    endless: bool = False
    # One env that runs by the wall clock, and cannot be copied, paused or reseeded. The rest applies only then.
    realtime: bool = False
    hz: Positive | None = None
    # The env's action that leaves it at rest, or "hold" to repeat the last one.
    neutral: tuple[float, ...] | Literal["hold"] | None = None
    # With "hold": the action that keeps the env where a reset leaves it.
    home: tuple[float, ...] | None = None
    # The most that the env's action changes in a step, in its own units: for all of its values, or for each.
    max_change: Positive | tuple[Positive, ...] | None = None
    # How long an action stays in force without a successor, and how long a picture may stay the same (0: for ever).
    stall_seconds: Positive | None = None
    frozen_seconds: NonNegative = 1.0
