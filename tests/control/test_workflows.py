import csv
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import same_weights
from PIL import Image
from stable_baselines3 import SAC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.control.learners.off_policy import OffPolicyLearner
from latentpilot.data import Dataset, LatentpilotError, Recipe
from latentpilot.data.envs.examples import Reach
from latentpilot.data.envs.make import make_env

QUICK = {
    "workers": 2,
    "run.ae_steps": 10,
    "sac.hidden": [32],
    "sac.learning_starts": 50,
    "ppo.rollout": 128,
    "agent.evaluations": 2,
    "agent.eval_episodes": 2,
}


def plain_returns(agent, env, seeds, rendered=False):
    returns = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        agent.reset()
        total, over = 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(
                agent.act(env.render() if rendered else observation)
            )
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
    return returns


def test_sac_learns_from_pixels(reach_run, reach):
    result = control.evaluate(reach_run.agent, env=reach, episodes=30, settings={"workers": 2})
    # Random play scores about -22.
    assert result.mean_return > -6
    assert result.success_rate > 0.8
    assert result.uses_images
    assert 6990 <= reach_run.env_steps <= 7000


def test_ppo_is_the_default_for_discrete_actions_and_learns(tmp_path, reach_run, reach):
    settings = {"env.args.discrete": True, "ppo.gamma": 0.8, "ppo.hidden": [64, 64], "agent.evaluations": 1}
    trained = control.train_agent(reach, reach_run.encoder, tmp_path, steps=16_000, settings=settings)
    assert control.evaluate(trained.agent, env=reach, episodes=30, settings={"workers": 2}).mean_return > -11


def test_the_agent_folder_has_logs_and_holds_the_best_agent(reach_run):
    rows = list(csv.DictReader((reach_run.agent / "progress.csv").read_text().splitlines()))
    evaluations = {
        int(row["time/env_steps"]): float(row["eval/mean_reward"]) for row in rows if row["eval/mean_reward"]
    }
    assert len(evaluations) == 4
    with (reach_run.agent / "policy.safetensors").open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little")))["__metadata__"]
    # A later one may be kept if it is as good within the error of the score.
    assert json.loads(metadata["latentpilot"])["env_steps"] >= max(evaluations, key=evaluations.get)
    events = EventAccumulator(str(reach_run.agent)).Reload()
    assert [event.step for event in events.Scalars("eval/mean_reward")] == list(evaluations)
    assert np.std(Image.open(reach_run.curve).convert("L")) > 10


def test_a_collapsed_policy_does_not_replace_a_better_one(tmp_path, reach_run, reach, monkeypatch):
    made, real = [], OffPolicyLearner.policy

    def collapsing(*arguments):
        made.append(policy := real(*arguments))
        # The first evaluation makes one policy to play, and one to keep.
        if len(made) > 2:
            policy.layers[-1][1].fill_(100)
        return policy

    monkeypatch.setattr(OffPolicyLearner, "policy", collapsing)
    control.train_agent(reach, reach_run.encoder, tmp_path, steps=2400, settings=QUICK | {"agent.eval_episodes": 8})
    assert len(made) == 3
    assert torch.equal(control.load_agent(tmp_path).policy.layers[-1][1], made[0].layers[-1][1])


def test_the_zip_loads_in_stock_sac_and_is_the_kept_agent(reach_run):
    agent = control.load_agent(reach_run.agent)
    inputs = torch.randn(20, agent.policy_input.size, generator=torch.Generator().manual_seed(0))
    actions, _ = SAC.load(reach_run.agent / "model.zip").predict(inputs.numpy(), deterministic=True)
    np.testing.assert_allclose(agent.policy(inputs, agent.policy.initial_memory(20))[0], actions, atol=1e-5)


def test_a_moved_folder_acts_the_same_in_a_plain_loop_without_its_zip(tmp_path, reach_run, reach):
    moved = shutil.copytree(reach_run.agent, tmp_path / "moved", ignore=shutil.ignore_patterns("*.zip"))
    result = control.evaluate(reach_run.agent, env=reach, episodes=5, seed=7, settings={"workers": 3})
    assert plain_returns(control.load_agent(moved), Reach(), range(7, 12)) == result.returns


@pytest.mark.parametrize(("env", "rendered"), [("CarRacing-v3", False), ("Pendulum-v1", True)])
def test_a_plain_loop_reproduces_evaluate_under_a_preset(tmp_path, env, rendered):
    control.run(env, tmp_path, steps=400, settings=QUICK | {"env.max_episode_steps": 50})
    result = control.evaluate(tmp_path, episodes=2, settings={"workers": 1})
    plain = gym.make(env, max_episode_steps=50, render_mode="rgb_array")
    assert plain_returns(control.load_agent(tmp_path), plain, range(2), rendered) == result.returns


def test_two_cameras_and_sensors_work_without_options(tmp_path, user_env):
    result = control.run(user_env("Mixed"), tmp_path, steps=600, seed=3, settings=QUICK)
    assert load_encoder(result.encoder, key="arm/0").spec.kinds == ("depth",)
    env = make_env(Recipe(user_env("Mixed")))
    assert plain_returns(control.load_agent(result.agent), env, [3, 4]) == list(result.returns)


def test_zeroing_the_state_vector_changes_nothing(tmp_path, user_env):
    normal, zeroed = (
        control.run(
            user_env("pendulum"),
            tmp_path / str(flag),
            steps=400,
            device="cpu",
            settings=QUICK | {"env.args.zeroed": flag},
        )
        for flag in (False, True)
    )
    assert Dataset(normal.dataset).column("sensors/state").any()
    assert not Dataset(zeroed.dataset).column("sensors/state").any()
    assert same_weights(normal.encoder, zeroed.encoder)
    assert same_weights(normal.agent / "policy.safetensors", zeroed.agent / "policy.safetensors")
    assert normal.returns == zeroed.returns


@pytest.mark.parametrize("algo", ["sac", "ppo"])
def test_a_seed_gives_the_same_weights_twice(tmp_path, reach_run, reach, algo):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        control.train_agent(
            reach, reach_run.encoder, tmp_path / name, algo=algo, steps=600, seed=seed, device="cpu", settings=QUICK
        )
    a, b, c = (tmp_path / name / "policy.safetensors" for name in "abc")
    assert same_weights(a, b)
    assert not same_weights(a, c)


def test_collect_plays_an_agent(tmp_path, reach_run, reach):
    control.collect(reach, tmp_path, frames=420, agent=reach_run.agent, settings={"workers": 2})
    assert np.nanmean(Dataset(tmp_path).column("reward")) > 0.4 * np.nanmean(
        Dataset(reach_run.dataset).column("reward")
    )


def test_env_options_follow_the_frames_into_the_agent(tmp_path, reach, capsys):
    control.collect(reach, tmp_path / "frames", frames=50, settings={"env.args.size": 24, "workers": 1})
    control.train_ae(tmp_path / "frames", tmp_path / "encoder", steps=2)
    control.train_agent(reach, tmp_path / "encoder", tmp_path / "agent", steps=40, settings=QUICK)
    assert control.load_agent(tmp_path / "agent").interface.recipe.args == {"size": 24}
    assert "env.args={'size': 24}" in capsys.readouterr().err


def test_a_run_that_is_out_of_time_still_gives_a_score(tmp_path, reach):
    assert control.run(reach, tmp_path, minutes=0.001, settings=QUICK).mean_return < 0


def test_force_replaces_a_folder_that_a_killed_run_left(tmp_path, reach_run, reach):
    shutil.copy(reach_run.agent / "agent.json", tmp_path)
    control.train_agent(reach, reach_run.encoder, tmp_path, steps=40, force=True, settings=QUICK)
    assert control.load_agent(tmp_path).policy.is_finite()


def test_the_video_shows_the_first_episode(tmp_path, reach_run, reach):
    av = pytest.importorskip("av")
    result = control.evaluate(reach_run.agent, env=reach, episodes=1, video=tmp_path / "play.mp4")
    with av.open(result.video) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(frames) == 21
    assert np.abs(frames[0][4::8, 4::8].astype(int) - Reach().reset(seed=0)[0]).mean() < 5


def test_evaluate_notices_an_agent_that_ignores_its_images(reach_run, reach):
    agent = control.load_agent(reach_run.agent)
    agent.policy.layers[0][0][:, agent.policy_input.from_images] = 0
    agent = control.Agent(agent.interface, agent.policy_input.encoders, agent.policy)
    assert control.evaluate(agent, env=reach, episodes=2).uses_images is False


@pytest.mark.parametrize("form", ["{}:Env", "{0.stem}:Env-v0"])
def test_a_stored_recipe_runs_no_code(tmp_path, reach_run, form):
    trap = tmp_path / "trap.py"
    trap.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    header = shutil.copytree(reach_run.agent, tmp_path / "agent") / "agent.json"
    content = json.loads(header.read_text())
    content["interface"]["recipe"]["id"] = form.format(trap)
    header.write_text(json.dumps(content))
    with pytest.raises(LatentpilotError, match="--env"):
        control.evaluate(tmp_path / "agent")
    assert not (tmp_path / "ran").exists()


def test_an_env_that_fails_in_training_leaves_the_agent_so_far(tmp_path, reach_run, user_env):
    with pytest.raises(LatentpilotError, match="ZeroDivisionError"):
        control.train_agent(
            user_env("Failing"), reach_run.encoder, tmp_path, steps=5000, settings=QUICK | {"env.args.how": "raise"}
        )
    assert control.load_agent(tmp_path).policy.is_finite()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_whole_pipeline_learns_on_cuda(tmp_path, reach):
    settings = {"ae.latent_dim": 12, "run.ae_steps": 400, "sac.gamma": 0.9}
    result = control.run(reach, tmp_path, steps=7000, device="cuda", settings=settings)
    assert result.mean_return > -7
    frames = Dataset(result.dataset).frames(range(50))
    on_cpu, on_gpu = (load_encoder(result.encoder, device=device).encode(frames) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05)


def test_a_long_warm_up_leaves_a_small_budget_time_to_learn(tmp_path, reach_run, reach):
    control.train_agent(reach, reach_run.encoder, tmp_path, steps=300, settings=QUICK | {"sac.learning_starts": 5000})
    assert SAC.load(tmp_path / "model.zip")._n_updates > 50
