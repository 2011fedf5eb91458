import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentpilot.control.replay.frames import FrameBuffer, remove_unused
from latentpilot.control.replay.hindsight import Hindsight
from latentpilot.control.replay.replay import Replay, RewardScale, Step
from latentpilot.data import LatentpilotError
from latentpilot.data.envs.goal_reward import pack_info, unpack_info

GAMMA = 0.9
ENDINGS = st.sampled_from([None, None, None, "terminated", "truncated"])


def play(replay, script):
    """Add one step for each (endings, interrupted), and return each env's plain list of transitions.

    Every observation is a different number, and the action is the transition's.
    """
    envs, rng = replay.envs, np.random.default_rng(0)
    history, seen = [[] for _ in range(envs)], None
    for step, (endings, interrupted) in enumerate(script):
        reached, opening, rewards = rng.normal(size=(3, envs, 1)).astype(np.float32)
        before = replay.begin(rng.normal(size=(envs, 1))) if seen is None else seen
        ended, actions = [env for env in range(envs) if endings[env]], step * envs + np.arange(envs)[:, None]
        terminated, rewards = np.array(endings) == "terminated", rewards[:, 0]
        seen = replay.add(Step(np.r_[reached, opening[ended]], actions, rewards, rewards, terminated, 0, ended))
        for env, ending in enumerate(endings):
            assert seen[env] == (opening if ending else reached)[env]
            history[env].append((before[env, 0], rewards[env], reached[env, 0], ending or interrupted))
        seen = None if interrupted else seen
    return history


def plain_return(transitions):
    total, discount = 0.0, 1.0
    for _, reward, reached, ending in transitions:  # noqa: B007
        total += discount * reward
        discount *= GAMMA
        if ending:
            break
    return transitions[0][0], reached, total, 0.0 if ending == "terminated" else discount


@st.composite
def scripts(draw):
    envs = draw(st.integers(1, 3))
    step = st.tuples(st.lists(ENDINGS, min_size=envs, max_size=envs), st.sampled_from([False] * 9 + [True]))
    length = draw(st.integers(1, 40))
    return draw(st.lists(step, min_size=length, max_size=length))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(script=scripts(), steps_held=st.integers(3, 12), n_steps=st.integers(1, 5))
def test_samples_match_a_plain_list(script, steps_held, n_steps):
    envs = len(script[0][0])
    replay = Replay(steps_held * envs, envs, 1, 1, reward_scale=1, seed=0)
    history = play(replay, script)
    both, actions, returns, discounts = (part[0] for part in replay.sample(1, 1000, GAMMA, n_steps))
    assert min(len(script), steps_held // 3) * envs <= len(replay) <= steps_held * envs + envs
    numbers, rows = np.unique(actions.long(), return_index=True)
    assert numbers.tolist() == list(range(len(script) * envs - len(replay), len(script) * envs))
    expected = [plain_return(history[number % envs][number // envs :][:n_steps]) for number in numbers]
    np.testing.assert_allclose(torch.cat((*both.chunk(2), returns, discounts), 1)[rows], expected, atol=1e-5)


@pytest.mark.parametrize(("episode_length", "held"), [(10**9, 100), (9, 90)])
def test_an_episode_costs_one_extra_row(episode_length, held):
    replay = Replay(100, 1, 1, 1)
    play(replay, [([None if (step + 1) % episode_length else "truncated"], False) for step in range(270)])
    assert len(replay) == held


@pytest.mark.parametrize(("demos", "expected"), [(0, [2000] * 8), (2, [5000] * 2 + [1000] * 6)])
def test_sampling_is_uniform_but_for_the_demonstrations_share(demos, expected):
    replay = Replay(100, 2, 1, 1, seed=0)
    play(replay, [([None, None], False)] * 4)
    replay.demos = demos
    _, counts = replay.sample(160, 100, GAMMA, demo_share=0.5).actions.unique(return_counts=True)
    np.testing.assert_allclose(counts, expected, rtol=0.1)


def test_memory_is_untouched_until_used():
    before = psutil.Process().memory_info().rss
    replay = Replay(1_000_000, 1, 1, 128)
    replay.begin(np.ones((1, 128)))
    replay.add(Step(np.ones((1, 128)), *np.ones((5, 1))))
    assert replay.sample(1, 8, GAMMA).observations.all()
    assert psutil.Process().memory_info().rss - before < 50e6


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(["future", "final", "episode"]), st.integers(1, 3), st.integers(12, 90), st.integers(0, 99))
def test_relabelled_goals_come_from_the_right_part_of_the_same_episode(strategy, envs, capacity, seed):
    def rows(episodes, steps):
        return np.stack([episodes, steps, 0 * steps - 1, 0 * steps - 1], 1)

    rng = np.random.default_rng(seed)
    hindsight = Hindsight(2, lambda achieved, desired, infos: [unpack_info(i)["step"] for i in infos], strategy, 0.75)
    replay = Replay(capacity * envs, envs, 1, 4, 1, hindsight, seed)
    # Two recorded episodes come first, in two parts.
    lengths, opens = {-1: 4, -2: 6}, np.isin(np.arange(12), [0, 5])
    recorded = rows(np.repeat([-1, -2], [5, 7]), np.r_[:5, :7])
    for part in (slice(7), slice(7, None)):
        nothing = np.zeros(len(opens[part]))
        replay.add_recorded(Step(recorded[part], nothing[:, None], *[nothing] * 4), opens[part], ~opens[part])
    replay._infos[1:12] = [pack_info({"step": step - 1}) for step in recorded[1:, 1].tolist()]
    episodes, steps = np.arange(envs), np.zeros(envs, int)
    replay.begin(rows(episodes, steps))
    for _ in range(50):
        done, nothing = (rng.random(envs) < 0.15) | (steps >= 7), np.zeros(envs)
        seen = np.r_[rows(episodes, steps + 1), rows(episodes + envs, 0 * steps)[done]]
        infos = [pack_info({"step": step}) for step in steps]
        replay.add(Step(seen, nothing[:, None], nothing, nothing, done, 0, np.flatnonzero(done).tolist(), infos))
        lengths |= dict(zip(episodes.tolist(), (steps + 1).tolist(), strict=True))
        episodes, steps = episodes + envs * done, np.where(done, 0, steps + 1)
        if rng.random() < 0.05:
            episodes, steps = episodes + envs, 0 * steps
            replay.begin(rows(episodes, steps))
    batch = replay.sample(2, 200, GAMMA)
    before, after = batch.observations[1].chunk(2)
    (episode, step, goal_episode, goal_step), last = after.T.numpy(), slice(50, None)
    assert torch.equal(before[:, 2:], after[:, 2:])
    assert np.array_equal(batch.returns[1].ravel(), step - 1)
    assert (goal_step[:50] == -1).all() and np.array_equal(goal_episode[last], episode[last])
    ends = np.array([lengths[number] for number in episode[last]])
    lowest = {"future": step[last], "final": ends, "episode": 1}[strategy]
    assert ((lowest <= goal_step[last]) & (goal_step[last] <= ends)).all()


def test_the_reward_scale_ignores_zeros_and_only_shrinks():
    scale = RewardScale()
    values = []
    for rewards in ([0, 0], [0] * 99 + [1e-6], [1e-7] * 50, [5e-5] * 10_000):
        scale.observe(np.array(rewards))
        values.append(scale.value())
    assert values == pytest.approx([1, 1e6, 1e6, 2e4], rel=0.01)


def noise(rows):
    frames = np.array([np.random.default_rng(row).integers(256, size=(8, 9, 3), dtype=np.uint8) for row in rows])
    return {"a/b": torch.from_numpy(frames).permute(0, 3, 1, 2), "": torch.tensor(rows)[:, None].double()}


def test_frames_stay_within_their_room_and_outlive_a_crash(tmp_path):
    frames = FrameBuffer(tmp_path, 40_000)
    for start in range(0, 600, 3):
        frames.append(noise(range(start, start + 3)), 0)
        if start == 297:
            state, first = frames.state_dict(), frames.first
            remove_unused(tmp_path, frames)
            assert 30_000 < sum(path.stat().st_size for path in tmp_path.glob("frames-*")) < 41_000
    assert frames.first > 300
    resumed = FrameBuffer(tmp_path, 40_000, 300)
    resumed.load_state_dict(state)
    assert resumed.first == first
    resumed.append(noise([7, 8]), 0)
    resumed.flush()
    rows = np.arange(resumed.first, 300, 5)
    torch.testing.assert_close(resumed.read(np.r_[rows, 301]), noise([*rows.tolist(), 8]), rtol=0, atol=0)

    damaged = resumed.files()[1]
    damaged.write_bytes(bytes(damaged.stat().st_size))
    with pytest.raises(LatentpilotError, match=f"{damaged.name} is damaged"):
        resumed.read(rows)
    damaged.unlink()
    without = FrameBuffer(tmp_path, 40_000, 300)
    without.load_state_dict(state)
    assert without.files() == resumed.files()[2:-1]
