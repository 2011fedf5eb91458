import pytest

from latentpilot.control.training.collector import PoolVecEnv
from latentpilot.control.training.schedule import Pace
from latentpilot.data import EnvPool, Recipe
from latentpilot.data.envs.player import Episode
from latentpilot.data.system.budget import Budget


@pytest.mark.parametrize("episodes", [1, 2])
def test_the_time_kept_back_is_near_what_evaluations_cost_despite_one_long_episode(episodes):
    with EnvPool(Recipe("latentpilot/Reach-v0", max_episode_steps=100_000), 2) as pool:
        env, budget = PoolVecEnv(pool, 0), Budget(seconds=1000)
        pace = Pace(env, budget, episodes, later_evaluations=1)
    env.env_steps = 100_000
    budget.spend(500)
    pace.note_evaluation([Episode(0, 1000, None)] * episodes, 1000 * episodes, seconds=10)
    pace.note_training([Episode(0, 500, None)] * 19 + [Episode(0, 10_000, None)])
    # Two evaluations of ten seconds are still to come.
    budget.spend(460)
    assert not pace.over()
    budget.spend(20)
    assert pace.over()
