import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import choose_algorithm
from latentpilot.control.training.collector import PoolCollector
from latentpilot.control.training.evaluator import Evaluator
from latentpilot.control.training.schedule import EvalSchedule
from latentpilot.data import EnvPool, LatentpilotError, Recipe
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.player import Episode
from latentpilot.data.system.budget import Budget

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(
    ("space", "agent", "message"),
    [
        (spaces.Discrete(3), {"algo": "td3"}, "TD3 cannot drive the discrete.*ppo, dqn, a2c or recurrent-ppo"),
        (spaces.Box(-1, 1), {"algo": "dqn"}, "DQN cannot drive the continuous.*sac, td3, ddpg"),
        (spaces.MultiBinary(2), {"algo": "dqn"}, "--algo ppo, a2c or recurrent-ppo"),
        (spaces.Discrete(3), {"algo": "ppo", "her": True}, r"--her needs\. Use --algo dqn\."),
        (spaces.Box(-1, 1), {"algo": "td3", "sde": True}, "gSDE.*sac, tqc, ppo"),
        (spaces.MultiBinary(2), {"her": True}, "No algorithm"),
    ],
)
def test_an_unfit_algorithm_names_those_that_fit(space, agent, message):
    with pytest.raises(LatentpilotError, match=message):
        choose_algorithm(resolve("Env", agent=agent), map_actions(space, Recipe("Env")))


@pytest.mark.parametrize("algo", ["td3", "a2c", "recurrent-ppo"])
def test_the_policy_changes_and_the_encoder_does_not(tmp_path, reach, reach_run, algo, monkeypatch):
    # The later policy is kept, whatever one episode says of it.
    monkeypatch.setattr("latentpilot.control.training.loop.pstdev", lambda _: np.inf)
    settings = {"workers": 1, "agent.evaluations": 1, "agent.eval_episodes": 1}
    settings |= {"ppo.rollout": 64, "ppo.epochs": 1} if "ppo" in algo else {}
    encoder = load_encoder(reach_run.encoder)
    before, agents = copy.deepcopy(encoder.state_dict()), []
    for steps, resume in ((40, False), (300, True)):
        control.train_agent(reach, encoder, tmp_path, algo=algo, steps=steps, resume=resume, settings=settings)
        agents.append(control.load_agent(tmp_path))
    for (early, _), (late, _) in zip(*(agent.policy.layers for agent in agents), strict=True):
        assert not torch.equal(early, late)
    for frozen in (encoder, agents[1].policy_input.encoders["image"]):
        torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("episodes", [1, 2])
def test_the_time_kept_back_is_near_what_evaluations_cost_despite_one_long_episode(episodes):
    with EnvPool(Recipe("latentpilot/Reach-v0", max_episode_steps=100_000), 2) as pool:
        schedule = EvalSchedule(Budget(seconds=1000), PoolCollector(pool, 0), 4)
    cost, schedule.collector.steps = Evaluator(schedule.collector, schedule, episodes, 0, later=1), 100_000
    schedule.budget.spend(500)
    cost.note_evaluation([Episode(0, 1000, None)] * episodes, 1000 * episodes, seconds=10)
    cost.note_training([Episode(0, 500, None)] * 19 + [Episode(0, 10_000, None)])
    # Two evaluations of ten seconds are still to come.
    schedule.budget.spend(460)
    assert not schedule.over()
    schedule.budget.spend(20)
    assert schedule.over()
