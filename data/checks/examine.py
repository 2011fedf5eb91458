"""Finds an env's faults: the fatal ones before a run, and all of them for `doctor`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from numpy.typing import NDArray

from ..envs.pool import EnvPool
from ..errors import Fault, FaultError, LatentpilotError
from ..schema import DESIRED
from ..system.budget import Budget, stop_requested
from ..system.progress import say
from .trial import LONGEST_STRETCH, Trace, Trial, wander

# One change could be a camera's last.
_PROOF_CHANGES = 2
_USUAL_SECONDS = 4.0
_SUSPICIOUS_SECONDS = 20.0
_REPLAY_SECONDS = 10.0
# Fewer equal moments from one seed could be an opening in which the controls are still locked.
_SURELY_IGNORED = 150


@dataclass(frozen=True)
class Findings:
    """`notes` are what could not be settled. `frames` has a sample (n, H, W, C) from each camera without a fault."""

    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    frames: dict[str, NDArray[Any]] = field(default_factory=dict)


def check_start(pool: EnvPool, seed: int) -> None:
    """Refuse an env with a fatal fault. A healthy one usually proves itself in two decisions."""
    trial = Trial(pool, seed)
    cameras = trial.cameras.values()

    def healthy() -> bool:
        idle = [camera for camera in cameras if camera.changes < _PROOF_CHANGES]
        return len(idle) < len(cameras) and not any(camera.rgb and camera.blank for camera in idle)

    def caught() -> list[Fault]:
        return [fault for fault in trial.faults.values() if fault.fatal]

    trial.play(lambda: healthy() or bool(caught()), Budget(seconds=_SUSPICIOUS_SECONDS))
    pool.rest()
    dead = [] if healthy() or stop_requested() else list(_dead_cameras(trial).values())
    if fatal := caught() or [fault for fault in dead if fault.fatal]:
        raise LatentpilotError(
            f"{fatal[0]}\nlatentpilot doctor looks further. To skip the start-up check: --set checks=false"
        )
    for fault in dead:
        say(f"warning: {fault}")


def examine(pool: EnvPool, seed: int) -> Findings:
    """Try the env for a few seconds, and for longer only if it looks faulty."""
    trial, found, budget = Trial(pool, seed), Findings(), Budget(seconds=_SUSPICIOUS_SECONDS)
    # A fixed goal's picture never changes.
    watched = {key: camera for key, camera in trial.cameras.items() if DESIRED not in key.split("/")}
    try:
        trial.play(lambda: budget.elapsed > _USUAL_SECONDS and all(c.moves for c in watched.values()), budget)
        pool.rest()
        found.faults.extend(trial.faults.values())
        dead, cut_short = _dead_cameras(trial), any(fault.fatal for fault in found.faults)
        for key, camera in trial.cameras.items():
            # Play that a fault cut short is too little to call a picture frozen.
            fault = dead.get(key) or (camera.doubtful() if len(camera.sample) > 1 else None)
            if fault and (fault.kind != "frozen" or (key in watched and not cut_short)):
                found.faults.append(fault)
            elif len(camera.sample):
                found.frames[key] = camera.sample
        if pool.recipe.realtime:
            found.notes.append("Actions were not tested: that takes replays from a seed, which real time rules out.")
        # Behind a broken camera, actions would be blamed for what it hides.
        elif found.frames.keys() == trial.cameras.keys() and not cut_short:
            _try_actions(pool, trial, found)
    except FaultError as error:
        found.faults.append(error.fault)
    except LatentpilotError as error:
        fix = "Mend that in the env; the checks could not be finished."
        found.faults.append(Fault("error", str(error), fix, fatal=True))
    return found


def _dead_cameras(trial: Trial) -> dict[str, Fault]:
    alone = all(camera.changes < _PROOF_CHANGES for camera in trial.cameras.values())
    return {key: fault for key, camera in trial.cameras.items() if (fault := camera.dead(alone))}


def _traces(pool: EnvPool, trial: Trial) -> Iterator[tuple[int, list[Trace]]]:
    """What the trial saw from each seed, and then a long stretch if it had no time for one."""
    yield from trial.traces.items()
    if max(map(len, trial.traces.values())) < LONGEST_STRETCH:
        seed, budget = min(trial.traces), Budget(seconds=_REPLAY_SECONDS)
        yield seed, list(map(Trace.of, takewhile(lambda _: not budget.over(), wander(pool, seed, LONGEST_STRETCH))))


def _try_actions(pool: EnvPool, trial: Trial, found: Findings) -> None:
    """Replay each seed with other actions. Only an exact repeat accuses, so randomness never does."""
    equal, rewarded = 0, False
    for seed, trace in _traces(pool, trial):
        for count, (before, moment) in enumerate(zip(trace, wander(pool, seed, len(trace), 1), strict=False), 1):
            now = Trace.of(moment)
            rewarded |= now.reward != before.reward
            if (now.checksum, now.first) != (before.checksum, before.first):
                if list(map(Trace.of, islice(wander(pool, seed, count), count))) != trace[:count]:
                    found.notes.append(
                        "Actions were not tested: the same seed and actions do not give the same episode twice."
                    )
                return
        equal = max(equal, len(trace))
    if rewarded:
        found.notes.append("Actions change the reward, but nothing that the agent observes.")
    elif equal < _SURELY_IGNORED:
        found.notes.append(f"Actions had no effect in {equal} frames, which is too few to be sure. The env is slow.")
    else:
        problem = (
            f"Actions have no effect in {pool.recipe.id}: from the same seed, different actions gave the same "
            f"{equal} observations and rewards in a row."
        )
        fix = "Check that step() applies its action, at the scale that action_space declares."
        found.faults.append(Fault("actions", problem, fix))
