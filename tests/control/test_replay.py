import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from latentpilot.control.replay.replay import Replay

GAMMA = 0.9
ENDINGS = st.sampled_from([None, None, None, "terminated", "truncated"])


def make(size, n_envs=1, n_steps=1, width=1):
    observations, actions = spaces.Box(-np.inf, np.inf, (width,)), spaces.Box(-1, 1, (1,))
    return Replay(size, observations, actions, "cpu", n_envs, n_steps, GAMMA)


def play(replay, script):
    """Add one step for each (endings, interrupted), and return each env's plain list of transitions.

    Every observation is a different number, and the action is the transition's slot.
    """
    n_envs, rng = replay.n_envs, np.random.default_rng(0)
    history = [[] for _ in range(n_envs)]
    obs = rng.normal(size=(n_envs, 1)).astype(np.float32)
    for step, (endings, interrupted) in enumerate(script):
        next_obs, first_obs, rewards = rng.normal(size=(3, n_envs, 1)).astype(np.float32)
        done = np.array([ending is not None for ending in endings])
        infos = [{"TimeLimit.truncated": ending == "truncated"} for ending in endings]
        replay.add(obs, next_obs, step * n_envs + np.arange(n_envs), rewards[:, 0], done, infos)
        if interrupted:
            replay.end_episodes()
        for env, ending in enumerate(endings):
            ending = ending or ("truncated" if interrupted else None)
            history[env].append((obs[env, 0], rewards[env, 0], next_obs[env, 0], ending))
        obs = np.where(done[:, None] | interrupted, first_obs, next_obs)
    return history


def plain_return(transitions):
    total, discount = 0.0, 1.0
    for _, reward, next_obs, ending in transitions:  # noqa: B007
        total += discount * reward
        discount *= GAMMA
        if ending:
            break
    return transitions[0][0], next_obs, total, 0.0 if ending == "terminated" else discount


@st.composite
def scripts(draw):
    n_envs = draw(st.integers(1, 3))
    step = st.tuples(st.lists(ENDINGS, min_size=n_envs, max_size=n_envs), st.sampled_from([False] * 9 + [True]))
    length = draw(st.integers(1, 40))
    return draw(st.lists(step, min_size=length, max_size=length))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(script=scripts(), steps_held=st.integers(1, 12), n_steps=st.integers(1, 5))
def test_samples_match_a_plain_list(script, steps_held, n_steps):
    n_envs = len(script[0][0])
    replay = make(steps_held * n_envs, n_envs, n_steps)
    history = play(replay, script)
    torch.manual_seed(0)
    batch = replay.draw(1000)

    assert min(len(script), (steps_held + 1) // 2) <= replay.size() <= min(len(script), steps_held)
    slots, rows = np.unique(batch.actions.long(), return_index=True)
    assert slots.tolist() == list(range((len(script) - replay.size()) * n_envs, len(script) * n_envs))
    got = torch.cat((*batch.observations.chunk(2), batch.returns, batch.discounts), 1)[rows]
    expected = [plain_return(history[slot % n_envs][slot // n_envs :][:n_steps]) for slot in slots]
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(("episode_length", "held"), [(10**9, 100), (9, 91)])
def test_an_episode_costs_one_extra_row(episode_length, held):
    replay = make(100)
    play(replay, [([None if (step + 1) % episode_length else "truncated"], False) for step in range(270)])
    assert replay.size() == held


def test_sampling_is_uniform():
    replay = make(8, n_envs=2)
    play(replay, [([None, None], False)] * 7)
    torch.manual_seed(0)
    _, counts = replay.draw(16_000).actions.unique(return_counts=True)
    np.testing.assert_allclose(counts, [2000] * 8, rtol=0.1)


def test_memory_is_untouched_until_used():
    before = psutil.Process().memory_info().rss
    replay = make(1_000_000, width=128)
    replay.add(np.ones((1, 128)), np.ones((1, 128)), np.ones(1), np.ones(1), np.zeros(1, bool), [{}])
    assert replay.draw(8).observations.all()
    assert psutil.Process().memory_info().rss - before < 50e6
