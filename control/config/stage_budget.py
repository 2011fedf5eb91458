"""What a run's budget gives to recording and to the autoencoder."""

import math

import msgspec

from ...ae.settings import AeSettings
from ...data.system.budget import Budget
from .settings import AgentSettings, Settings

_DEFAULT_MINUTES = 5.0
# Collection takes at most this share of a step budget.
_COLLECTED_STEPS = 0.2
_MOST_AE_SECONDS = 150.0


def agent_budget(settings: AgentSettings) -> Budget:
    return Budget.of(settings.steps, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))


def collect_share(settings: Settings, budget: Budget) -> tuple[int, float | None]:
    """The frames to record, and the most seconds that it may take."""
    count = int(min(settings.collect.frames, max(2, _COLLECTED_STEPS * budget.steps / settings.env.repeat)))
    return count, settings.run.collect_share * budget.seconds if math.isfinite(budget.seconds) else None


def ae_share(settings: Settings, budget: Budget) -> AeSettings:
    ae = settings.ae
    if not math.isfinite(budget.seconds):
        return ae if ae.steps or ae.minutes else msgspec.structs.replace(ae, steps=settings.run.ae_steps)
    seconds = min(settings.run.ae_share * budget.seconds, _MOST_AE_SECONDS)
    if ae.steps or ae.minutes:
        seconds = min(60 * (ae.minutes or math.inf), budget.seconds_left / 2)
    return msgspec.structs.replace(ae, minutes=max(seconds, 0.01) / 60)
