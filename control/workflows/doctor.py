"""`latentpilot doctor`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...data.checks.examine import examine
from ...data.envs.pool import EnvPool
from ...data.errors import Fault, LatentpilotError
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget
from ...data.system.files import PathLike
from ..config.resolve import CommandLine, Overrides, resolve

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
    if isinstance(settings, CommandLine):
        settings.refuse("doctor makes every check", "checks")
    if encoder is None and device != "cpu":
        raise LatentpilotError("--device would have no effect, as it is where an --encoder runs. Leave it out.")
    if encoder is None:
        chosen = resolve(env, config, settings)
    else:
        # Without an encoder, torch is never imported.
        from ..stages import resolve_for

        chosen = resolve_for(encoder, env, config, settings)
    with EnvPool(chosen.env, chosen.workers or 1) as pool:
        found = examine(pool, seed)
    if encoder is not None:
        from ...ae.mismatch import misfits

        found.faults.extend(misfits(encoder, pool.schema.cameras, found.frames, env, device))
    return Diagnosis(found.faults, found.notes, pool.env_steps, budget.elapsed, pool.timing)
