"""`latentpilot doctor`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...data.checks.examine import examine
from ...data.envs.pool import EnvPool
from ...data.envs.recipe import refuse_given
from ...data.errors import Fault
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget
from ...data.system.files import PathLike
from ..config.resolve import Overrides, resolve

if TYPE_CHECKING:
    from ...ae.store import Encoders


@dataclass(frozen=True)
class Diagnosis:
    """`faults` is empty for a healthy env. `notes` say what could not be settled."""

    faults: list[Fault]
    notes: list[str]
    env_steps: int
    seconds: float
    timing: Timing | None = None


def doctor(
    env: str,
    encoder: "Encoders | None" = None,
    *,
    seed: int = 0,
    device: str = "cpu",
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Diagnosis:
    """Try `env` for a few seconds and name its faults, and those of its frames as `encoder` sees them."""
    budget = Budget()
    refuse_given({"checks": not (settings or {}).get("checks", True)}, "doctor makes every check", "checks")
    if encoder is None:
        refuse_given({"--device": device != "cpu"}, "it is where an --encoder runs", "--device")
        chosen = resolve(env, config, settings)
    else:
        # Without an encoder, torch is never imported.
        from .train_agent import resolve_for

        chosen = resolve_for(encoder, env, config, settings)
    with EnvPool(chosen.env, chosen.workers or 1) as pool:
        found = examine(pool, seed)
    if encoder is not None:
        from ...ae.mismatch import misfits

        found.faults.extend(misfits(encoder, pool.schema.cameras, found.frames, env, device))
    return Diagnosis(found.faults, found.notes, pool.env_steps, budget.elapsed, pool.timing)
