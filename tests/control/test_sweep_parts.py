"""What a sweep does around Ray, which is never started here."""

import csv
import tomllib

import msgspec
import pytest
from msgspec.structs import replace

from latentpilot import control
from latentpilot.control.config.resolve import resolve
from latentpilot.control.sweeping.engine import distributions, to_changes, to_point
from latentpilot.control.sweeping.job import run_job
from latentpilot.control.sweeping.plan import Job, Outcome, Plan
from latentpilot.control.sweeping.results import best_of, config_for, latex, markdown, runs_csv, summarise
from latentpilot.control.workflows import sweep
from latentpilot.data import LatentpilotError

pytestmark = pytest.mark.usefixtures("one_thread")
REACH = "latentpilot/Reach-v0"
QUICK = {"workers": 1, "run.ae_steps": 3, "ae.latent_dim": 8, "agent.eval_episodes": 1, "agent.steps": 300}


def plan_for(env, settings, space=None):
    return Plan(msgspec.to_builtins(resolve(env, overrides=QUICK | settings)), space or {}, (), None, None, None, 10, 0)


def score(plan, job, work, interim=lambda *_: None):
    outcome = run_job(plan, job, work, "cpu", interim)
    assert outcome.error is None
    return outcome


def test_the_state_arm_learns_and_random_play_does_not(tmp_path):
    plan = plan_for("CartPole-v1", {"agent.steps": 8000, "workers": 2, "agent.eval_episodes": 2})
    assert score(plan, Job(0, arm="state"), tmp_path).mean_return > 100
    assert score(plan, Job(0, arm="random"), tmp_path).mean_return < 40


def test_the_pixels_arm_learns(tmp_path, user_env):
    settings = {"agent.steps": 1500, "ppo.rollout": 128, "ppo.epochs": 3, "ppo.gamma": 0.1, "ppo.batch_size": 32}
    plan = plan_for(user_env("Lamp"), settings)
    assert score(plan, Job(0, arm="pixels"), tmp_path).mean_return > 9
    assert score(plan, Job(0, arm="random"), tmp_path).mean_return < 7


@pytest.mark.parametrize(("env", "algo"), [("ReachTwoCameras", "td3"), ("ReachDepth", "recurrent-ppo")])
def test_the_pixels_arm_takes_any_observation(tmp_path, env, algo):
    small = {"td3.batch_size": 8, "td3.updates_per_step": 0.1, "ppo.rollout": 32, "ppo.batch_size": 32, "ppo.epochs": 1}
    plan = plan_for(f"latentpilot/{env}-v0", small | {"agent.algo": algo, "agent.steps": 200})
    assert score(plan, Job(0, arm="pixels"), tmp_path).env_steps == 200


def test_the_pixels_arm_reserves_no_more_replay_than_its_budget_can_fill(tmp_path):
    settings = {"agent.algo": "sac", "agent.steps": 100, "sac.batch_size": 8, "sac.buffer_size": 10**9}
    assert score(plan_for(REACH, settings), Job(0, arm="pixels"), tmp_path).env_steps == 100


def test_runs_share_what_their_settings_allow_and_each_pays_for_it(tmp_path):
    plan = plan_for(REACH, {})
    runs = [score(plan, Job(0, changes), tmp_path) for changes in ({}, {"sac.gamma": 0.5}, {"ae.latent_dim": 6})]
    assert [len(list(tmp_path.glob(f"shared/{kind}-*"))) for kind in ("dataset", "encoder")] == [1, 2]
    assert [run.env_steps for run in runs] == [300] * 3
    assert all(run.curve[0][0] > 60 for run in runs)


def test_a_run_starts_its_replay_from_the_demonstrations(tmp_path, capsys):
    demos = control.collect(REACH, tmp_path / "demos", frames=40, settings={"workers": 1}).dataset
    score(replace(plan_for(REACH, {"agent.steps": 60}), demos=(str(demos),)), Job(0), tmp_path)
    assert "The replay starts with" in capsys.readouterr().err


def test_a_stopped_trial_carries_on_and_tells_its_earlier_scores(tmp_path):
    def stop(stage, value):
        if stage == 2:
            raise SystemExit

    plan, heard = plan_for(REACH, {}), []
    with pytest.raises(SystemExit):
        score(plan, Job(0), tmp_path, stop)
    assert score(plan, Job(0), tmp_path, lambda stage, _: heard.append(stage)).env_steps == 300
    assert heard == [1, 2, 3]


def test_the_space_keeps_types_and_scales():
    space = {"sac.hidden": [[16], [32, 32]], "sac.n_steps": "1..5", "sac.learning_rate": "1e-4..1e-3"}
    found = distributions(plan_for(REACH, {}, space))
    assert type(found["sac.n_steps"].low) is int and not found["sac.n_steps"].log and found["sac.learning_rate"].log
    point = {"sac.hidden": 1, "sac.n_steps": 2, "sac.learning_rate": 2e-4}
    assert to_changes(space, point)["sac.hidden"] == [32, 32] and to_point(space, to_changes(space, point)) == point


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compare": ["state"]}, "no state apart"),
        ({"compare": ["latents"]}, "takes some of"),
        ({"compare": ["latent"], "minutes": 1}, "equal budgets"),
        ({"tune": {"sac.gamma": [0.9]}}, "--trials"),
        ({"trials": 2, "tune": {"sac.gama": [0.9]}}, "Did you mean"),
        ({"trials": 2, "tune": {"sac.gamma": "0.9..1.1"}}, "sac.gamma is not valid"),
        ({"trials": 2, "tune": {"sac.gamma": 0.9}}, "LOW..HIGH"),
        ({"trials": 2, "tune": {"agent.steps": [1, 2]}}, "cannot be tuned"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(sweep, "cluster", lambda _: pytest.fail("It was not refused."))
    with pytest.raises(LatentpilotError, match=message):
        control.sweep(REACH, tmp_path / "out", steps=100, settings={"checks": False}, **options)
    assert not (tmp_path / "out").exists()


def test_intervals_are_students_and_a_failure_counts_against_a_row():
    steady = [Outcome(Job(seed), 0, mean_return=value, seconds=60) for seed, value in enumerate((1.0, 2.0, 3.0))]
    shaky = [Outcome(Job(0, {"sac.tau": 1}), 0, mean_return=9.0), Outcome(Job(1, {"sac.tau": 1}), 0, error="NaN")]
    rows = summarise(steady + shaky)
    assert (rows[0].mean_return, rows[0].return_ci) == (2, pytest.approx(4.303 / 3**0.5, rel=1e-3))
    assert (rows[1].return_ci, rows[1].failed, best_of(rows)) == (None, 1, rows[0])


@pytest.mark.parametrize(
    ("scale", "text"), [(1e-6, "−2e-06 ± 2.48e-06"), (1, "−2 ± 2.48"), (1e6, "−2e+06 ± 2.48e+06"), (0.0, "0 ± 0")]
)
def test_a_table_can_be_read_at_any_scale(scale, text):
    rows = summarise([Outcome(Job(seed), 0, mean_return=-seed * scale, success_rate=0.5) for seed in (1, 2, 3)])
    assert f"| {text} | 50.0% ± 0.0% | n/a |" in markdown(rows, "")


def test_users_text_stays_text():
    outcome = Outcome(Job(0, {"env.args.name": "a|b_%<i>"}), 0, mean_return=-1.0)
    rows = summarise([outcome])
    assert r"a\|b\_%\<i\>" in markdown(rows, "")
    assert r"a\textbar{}b\_\%\textless{}i" in (text := latex(rows, r"\input{x}")) and r"\input" not in text
    (line,) = csv.DictReader(runs_csv([replace(outcome, error="=1+1")]).splitlines())
    assert (line["error"], line["return"]) == ("'=1+1", "-1.0")


@pytest.mark.parametrize("env", ["CarRacing-v3", "dm_control/cartpole-swingup-v0"])
def test_the_config_gives_the_same_settings(tmp_path, env):
    settings = resolve(env, overrides={"sac.reward_scale": 1.0, "env.args.x": None, "preset": True})
    text, unset = config_for(settings)
    (path := tmp_path / "best.toml").write_text(text)
    assert unset == ["env.args.x=none"] and "ppo" not in tomllib.loads(text)
    assert resolve(env, path, {"env.args.x": None}) == replace(settings, preset=False)
