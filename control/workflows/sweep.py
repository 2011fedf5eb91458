"""`latentpilot sweep`: seeds, trials of settings and baselines, on one machine or many."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from ...ae.store import encoders_for
from ...data.checks.examine import check_start
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import PathLike, as_paths, discard, write_text
from ...data.system.folders import Contents, OutputFolder, marked
from ...data.system.stored import check_unchanged
from ..config.resolve import Overrides
from ..config.settings import Algo, Settings
from ..resume import Sources, sources_fingerprint
from ..stages import open_given, refuse_unused, resolve_for
from ..sweeping.cluster import check_shared, cluster, need
from ..sweeping.engine import Engine, distributions, usual_space
from ..sweeping.plan import PLAN, Arm, Job, Outcome, Plan, outcomes, read, write
from ..sweeping.results import Row, best_of, config_for, draw_curves, latex, markdown, runs_csv, summarise
from ..training.checks import check_training

# The best trials that are run again on fresh seeds, beside the settings that the search started from.
_FINALISTS = 2
# The same on every node, as it changes what a seed gives.
_WORKERS = 4
_RESULTS = {
    "runs": "runs.csv",
    "trials": "trials.csv",
    "table": "table.md",
    "latex": "table.tex",
    "config": "best.toml",
}
_CURVES = "curves.png"
_MARKS = {
    PLAN: b'"kind": "sweep"',
    **dict.fromkeys(("runs.csv", "trials.csv"), b"name,seed,status,return,"),
    **dict.fromkeys(("table.md", "table.tex"), b"fresh episodes a seed"),
    "best.toml": b"preset = false",
    _CURVES: b"Matplotlib",
}
_SWEEP_FILES = Contents((PLAN,), tuple(_MARKS), marked(_MARKS))


@dataclass(frozen=True)
class Sweep:
    """`best` is the row with the highest return. `config` has the best settings for latents, bar those in `unset`."""

    folder: Path
    seconds: float
    interrupted: bool
    best: Row | None = None
    rows: tuple[Row, ...] = ()
    errors: tuple[str, ...] = ()
    runs: Path | None = None
    trials: Path | None = None
    table: Path | None = None
    latex: Path | None = None
    curves: Path | None = None
    config: Path | None = None
    unset: tuple[str, ...] = ()


@stop_gently()
def sweep(
    env: str,
    out: PathLike,
    *,
    seeds: int = 3,
    trials: int = 0,
    tune: Mapping[str, Any] | None = None,
    compare: Sequence[str] = (),
    address: str | None = None,
    cpus: int | None = None,
    dataset: PathLike | None = None,
    encoder: PathLike | Mapping[str, PathLike] | None = None,
    algo: str | None = None,
    her: bool | None = None,
    demos: Sources = None,
    steps: int | None = None,
    minutes: float | None = None,
    episodes: int = 20,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Sweep:
    """Do what `run` does on each of `seeds` seeds, after `trials` trials of settings, or for each arm of `compare`.

    `steps` and `minutes` are each run's. `tune` maps settings to a list of choices, or to a range as "LOW..HIGH".
    To `resume`, repeat the call: `seeds` and `trials` may grow.
    """
    clock, folder = Budget(), Path(out)
    for module in ("optuna", "scipy", "tomli_w"):
        need(module)
    OutputFolder(folder, _SWEEP_FILES, force, resume)
    flags = {"algo": algo, "her": her, "steps": steps, "minutes": minutes}
    with open_given(dataset, encoder) as frames:
        chosen = resolve_for(frames or encoder, env, config, settings, agent=flags)
    chosen = replace(chosen, workers=chosen.workers or _WORKERS)
    _check_request(chosen, seeds, trials, tune, compare, demos)
    sources_fingerprint(demos)
    algorithm = _try_env(chosen, encoder, compare, demos, seed)
    refuse_unused(settings, chosen, algorithm, bool(demos), encoder is None)
    given = {
        "settings": chosen,
        "space": dict(tune or usual_space(algorithm)) if trials else {},
        "compare": list(dict.fromkeys(compare)),
        "dataset": _path(dataset),
        "encoder": {key: _path(each) for key, each in encoder.items()}
        if isinstance(encoder, Mapping)
        else _path(encoder),
        "demos": [_path(each) for each in as_paths(demos)] or None,
    }
    plan = msgspec.json.decode(msgspec.json.encode(given | {"episodes": episodes, "seed": seed}), type=Plan)
    distributions(plan)
    plan = _carry_on(plan, folder, resume)
    # Even --force works in place, as each plan's runs have a folder of their own.
    with OutputFolder(folder, _SWEEP_FILES, force, resume=True):
        write(folder / PLAN, plan)
        work = folder.resolve() / plan.work
        engine = Engine(plan, work, device, cpus or (1 if chosen.agent.steps else 2), os.getcwd())
        with cluster(address):
            check_shared(work)
            if trials > plan.searched:
                engine.search(trials)
            if not stop_requested():
                write(folder / PLAN, replace(plan, searched=max(trials, plan.searched)))
                engine.run(_jobs(plan, seeds, outcomes(work)))
        if stop_requested():
            return Sweep(folder, clock.elapsed, interrupted=True)
        return _report(plan, seeds, outcomes(work), folder, clock)


def _path(given: PathLike | None) -> str | None:
    """As every node can open it. An encoder's name need not be a path."""
    return None if given is None else os.path.abspath(given) if os.path.exists(given) else os.fspath(given)


def _check_request(
    settings: Settings, seeds: int, trials: int, tune: Any, compare: Sequence[str], demos: Sources
) -> None:
    agent, arms = settings.agent, ", ".join(get_args(Arm))
    refusals = (
        (seeds < 1 or trials < 0, "A sweep needs one seed or more, and no negative number of trials."),
        (settings.env.realtime, "A sweep makes many copies of its env, so it cannot run in real time."),
        (tune and not trials, "--tune says what trials try. Say how many with --trials N."),
        (set(compare) - set(get_args(Arm)), f"--compare takes some of {arms}, not {', '.join(compare)}."),
        (compare and trials, "--compare keeps the settings fixed. Search first, then compare with --config best.toml."),
        (compare and (agent.minutes or not agent.steps), "--compare needs equal budgets: give --steps, not --minutes."),
        ("pixels" in compare and agent.her, "The pixels baseline has no --her. Leave pixels out of --compare."),
        (
            demos and {"pixels", "state"} & set(compare),
            "--demos serve latents alone, so the comparison would be unfair.",
        ),
    )
    for wrong, message in refusals:
        if wrong:
            raise LatentpilotError(message)


def _try_env(settings: Settings, encoder: Any, compare: Sequence[str], demos: Sources, seed: int) -> Algo:
    """Find here, once, what would otherwise fail in every run."""
    if "state" in compare:
        EnvPool(settings.env, 1, blind=True).close()
    with EnvPool(settings.env, 1) as pool, open_frames(*as_paths(demos)) if demos else nullcontext() as recorded:
        algo = check_training(pool, settings, recorded)
        if encoder is not None:
            encoders_for(pool.schema.cameras, encoder, settings.env.id)
        if settings.checks:
            check_start(pool, seed)
    return algo


def _carry_on(plan: Plan, folder: Path, resume: bool) -> Plan:
    """The stored plan, or else the new one with a folder of its own, so that no earlier run is lost."""
    stored = read(folder / PLAN, Plan) if resume else None
    if stored is None:
        names = ("runs" if number == 1 else f"runs-{number}" for number in itertools.count(1))
        return replace(plan, work=next(name for name in names if not (folder / name).exists()))
    advice = "Repeat its command with --resume, or start again with --force."
    check_unchanged(_request(stored), _request(plan), f"{folder} was started", advice, free=("work", "searched"))
    return stored


def _request(plan: Plan) -> dict[str, Any]:
    """By the names that users know, and alike whichever version stored it."""
    fields = msgspec.to_builtins(plan) | {"settings": None, "demos": as_paths(plan.demos)}
    return fields | msgspec.to_builtins(plan.settings_with({}))


def _jobs(plan: Plan, seeds: int, known: Sequence[Outcome]) -> list[Job]:
    """The trials had `plan.seed`, so those that are judged again get the seeds after it."""
    ranked = sorted(
        (each for each in known if each.job.trial and each.mean_return is not None), key=lambda o: -(o.mean_return or 0)
    )
    kinds = ([Job(0, arm=arm) for arm in plan.compare] or [Job(0)]) + [each.job for each in ranked[:_FINALISTS]]
    first = plan.seed + bool(plan.space)
    return [replace(job, seed=seed, trial=False) for job in kinds for seed in range(first, first + seeds)]


def _report(plan: Plan, seeds: int, known: Sequence[Outcome], folder: Path, clock: Budget) -> Sweep:
    runs = [outcome for job in _jobs(plan, seeds, known) for outcome in known if outcome.job == job]
    tried = [outcome for outcome in known if outcome.job.trial]
    errors = tuple(f"{each.job.name}, seed {each.job.seed}: {each.error}" for each in tried + runs if each.error)
    rows = summarise(runs)
    if (best := best_of(rows)) is None:
        raise LatentpilotError(f"Every run failed. {errors[0]}")
    settings = plan.settings_with({})
    budget = f"{settings.agent.steps:,} env steps a run" if settings.agent.steps else "equal time a run"
    caption = f"{settings.env.id}, {budget}, {plan.episodes} fresh episodes a seed. ± is a 95% interval over seeds."
    texts = {
        "runs": runs_csv(runs),
        "table": markdown(rows, caption),
        "latex": latex(rows, caption),
    }
    unset: list[str] = []
    if tried:
        texts["trials"] = runs_csv(tried)
    if ours := best_of([row for row in rows if row.changes or row.name == "latent"]):
        texts["config"], unset = config_for(plan.settings_with(ours.changes))
    for name, text in texts.items():
        write_text(folder / _RESULTS[name], text)
    for name in _RESULTS.keys() - texts.keys():
        discard(folder, _RESULTS[name])
    draw_curves(curves := folder / _CURVES, runs, settings.env.id)
    files = {name: folder / _RESULTS[name] for name in texts}
    return Sweep(folder, clock.elapsed, False, best, tuple(rows), errors, curves=curves, unset=tuple(unset), **files)
