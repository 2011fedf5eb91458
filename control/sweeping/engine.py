"""Hands a sweep's runs to Ray Tune, with Optuna to choose trials from a space of settings and ASHA to stop poor ones.

Tune's own files are pickles, so none is ever read. A resumed search is told its earlier trials again, from ours.
"""

import math
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.errors import LatentpilotError
from ...data.system.budget import stop_requested
from ...data.system.progress import Progress
from ..config.settings import Algo, section_name
from .cluster import need, nodes, work_in
from .plan import Job, Plan, outcomes

# Times that one run may lose its node or its process.
_RETRIES = 3
# Of the trials that reach half of the budget, one in this many goes on.
_THINNING = 3
_RANDOM_TRIALS = 6
_COMMON = {"learning_rate": "3e-4..3e-3", "gamma": [0.9, 0.95, 0.98, 0.99]}
_ON_POLICY = {"gae_lambda": "0.8..0.98", "entropy_weight": "1e-4..3e-2"}
_OFF_POLICY = {"n_steps": [1, 3, 5], "tau": "3e-3..3e-2"}
# Trials are compared at the same points of the same budget.
_FIXED = "env.id", "agent.steps", "agent.minutes", "agent.evaluations"


def usual_space(algo: Algo) -> dict[str, Any]:
    """Settings of the learner alone, so that all trials share one encoder."""
    section = section_name(algo)
    own = _ON_POLICY if section in ("ppo", "a2c") else _OFF_POLICY
    return {f"{section}.{name}": values for name, values in (_COMMON | own).items()}


def distributions(plan: Plan) -> dict[str, Any]:
    """Optuna's form of the space, once every choice and both ends of every range have proved to be valid settings.

    A choice is drawn by its position, as Optuna cannot hold a list.
    """
    optuna, found = need("optuna.distributions"), {}
    for name, values in plan.space.items():
        if name in _FIXED or name.startswith("env.realtime"):
            raise LatentpilotError(f"{name} must be the same in every trial, so it cannot be tuned.")
        if isinstance(values, list) and values:
            found[name] = optuna.CategoricalDistribution(range(len(values)))
        else:
            values = low, high = _ends(name, values)
            kind = optuna.IntDistribution if isinstance(low, int) else optuna.FloatDistribution
            found[name] = kind(low, high, log=low > 0 and high >= 9.99 * low)
        for value in values:
            plan.settings_with({name: value})
    return found


def _ends(name: str, text: Any) -> tuple[Any, Any]:
    for number in (int, float):
        try:
            low, high = map(number, str(text).split(".."))
        except ValueError:
            continue
        if float("-inf") < low < high < float("inf"):
            return low, high
    raise LatentpilotError(f"--tune {name} takes a range as LOW..HIGH, or choices as [A,B,C], not {text!r}.")


def to_changes(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Four digits are plenty, and leave a config that people can read."""
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in point.items()}
    return {name: each[point[name]] if isinstance(each, list) else rounded[name] for name, each in space.items()}


def to_point(space: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each.index(changes[key]) if isinstance(each, list) else changes[key] for key, each in space.items()}


@dataclass(frozen=True)
class Engine:
    plan: Plan
    work: Path
    device: str
    cpus: int
    cwd: str

    def search(self, trials: int) -> None:
        plan, optuna, tune = self.plan, need("optuna"), need("ray.tune")
        known = [to_point(plan.space, each.job.changes) for each in outcomes(self.work) if each.job.trial]
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=plan.seed + len(known))
        aim, stages = {"metric": "score", "mode": "max"}, plan.settings["agent"]["evaluations"]
        searcher = need("ray.tune.search.optuna").OptunaSearch(
            distributions(plan), points_to_evaluate=known, sampler=sampler, **aim
        )
        scheduler = tune.schedulers.ASHAScheduler(
            time_attr="stage", max_t=stages, grace_period=max(1, stages // 2), reduction_factor=_THINNING, **aim
        )
        count = max(trials, len(known))
        options = {"search_alg": searcher, "scheduler": scheduler, "num_samples": count}
        self._tune("search", count, lambda point: Job(plan.seed, to_changes(plan.space, point), trial=True), **options)

    def run(self, jobs: Sequence[Job]) -> None:
        done = [each.job for each in outcomes(self.work) if each.mean_return is not None]
        if left := [job for job in jobs if job not in done]:
            grid = {"index": need("ray.tune").grid_search(list(range(len(left))))}
            self._tune("seeds", len(left), lambda point: left[point["index"]], config=grid)

    def _tune(self, title: str, count: int, choose: Callable[[Any], Job], **options: Any) -> None:
        tune, alive = need("ray.tune"), nodes()
        cpus = min(self.cpus, max(node.cpus for node in alive))
        slots, gpus = sum(node.cpus // cpus for node in alive), sum(node.gpus for node in alive)
        # The networks are small, so runs share GPUs evenly.
        share = math.floor(100 / math.ceil(slots / gpus)) / 100 if gpus and self.device != "cpu" else 0

        class Watch(tune.Callback):
            def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
                ended = sum(trial.is_finished() for trial in trials)
                progress.update(ended / count, f"{ended} of {count} runs have ended")

            def __getstate__(self) -> dict[str, Any]:
                return {}

        class Interrupt(tune.Stopper):
            def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
                return False

            def stop_all(self) -> bool:
                return stop_requested()

        with tempfile.TemporaryDirectory(prefix=".tune-", dir=self.work, ignore_cleanup_errors=True) as storage:
            with Progress(title) as progress, warnings.catch_warnings(action="ignore"):
                results = tune.run(
                    lambda point: self._work_on(choose(point)),
                    resources_per_trial={"cpu": cpus, "gpu": share},
                    # Optuna learns only from trials that ended before it was asked for the next.
                    max_concurrent_trials=slots if "search_alg" in options else None,
                    max_failures=_RETRIES,
                    raise_on_failed_trial=False,
                    reuse_actors=True,
                    storage_path=storage,
                    stop=Interrupt(),
                    callbacks=[Watch()],
                    verbose=0,
                    **options,
                )
            if broken := [trial for trial in results.trials if trial.status == "ERROR"]:
                reason = str(broken[0].get_error()).strip().splitlines()[-1]
                raise LatentpilotError(f"A run broke {_RETRIES + 1} times: {reason}\n--resume carries on.")

    def _work_on(self, job: Job) -> None:
        from .job import run_job

        def report(stage: int, score: float) -> None:
            need("ray.tune").report({"stage": stage, "score": score})

        work_in(self.cwd)
        outcome = run_job(self.plan, job, self.work, self.device, report)
        if outcome.mean_return is not None:
            report(self.plan.settings["agent"]["evaluations"], outcome.mean_return)
