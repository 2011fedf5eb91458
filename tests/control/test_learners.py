import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn
from toy_envs import STATES, Echo, Signs, ToyTrainer, accuracy

from latentpilot.ae.snapshot import load_snapshot, random_state, save_snapshot, set_random_state
from latentpilot.control.learners.build import stock_class
from latentpilot.control.replay.hindsight import Hindsight
from latentpilot.control.training.loop import Best

pytestmark = pytest.mark.usefixtures("one_thread")
BOX, CLASSES, SEVERAL = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.MultiDiscrete([2, 4])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
ROLLOUT = {"rollout": 128, "batch_size": 32, "epochs": 3}
ALL = ["sac", "td3", "ddpg", "tqc", "dqn", "ppo", "a2c", "recurrent-ppo"]


def signs(space):
    return lambda: Signs(space)


def small(algo, make=None, **options):
    section = {"ppo": ROLLOUT, "recurrent-ppo": ROLLOUT | {"lstm_size": 8, "epochs": 1}}.get(algo, {})
    return ToyTrainer(make or signs(CLASSES if algo == "dqn" else BOX), algo, **section | options)


def weights(trainer):
    return copy.deepcopy(trainer.learner.network.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algo", "space", "section"),
    [
        ("sac", BOX, {}),
        ("sac", BOX, {"layer_norm": False, "n_steps": 1, "gamma": 0.9, "target_entropy": -0.5, "tau": 0.3}),
        ("sac", BOX, {"hidden": [], "initial_entropy_weight": 1}),
        ("sac", BOX, {"hidden": [20, 12, 28]}),
        ("td3", BOX, {"tau": 0.2}),
        ("td3", BOX, {"layer_norm": False}),
        ("ddpg", BOX, {}),
        ("dqn", CLASSES, {"tau": 0.5}),
        ("ppo", BOX, ROLLOUT | {"entropy_weight": 0.1}),
        ("ppo", CLASSES, ROLLOUT | {"clip_range": 0.05, "value_weight": 0.9, "max_grad_norm": 100, "batch_size": 50}),
        ("ppo", SEVERAL, ROLLOUT | {"activation": "relu", "hidden": [9] * 3}),
        ("ppo", spaces.MultiBinary(2), ROLLOUT | {"batch_size": 127, "epochs": 1}),
    ],
    ids=str,
)
def test_a_hand_written_update_matches_stock(algo, space, section, device, monkeypatch):
    if device == "cuda":
        # A graph's noise is not that of eager calls, so both sides are given none.
        monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
        monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc)
        monkeypatch.setattr(torch.Tensor, "normal_", lambda self, *_, **__: self.fill_(0.1))
    ours, stock = (ToyTrainer(signs(space), algo, device=device, stock=flag, **section) for flag in (False, True))
    ours.learn(256 if algo == "ppo" else 70)
    assert type(ours.learner) is not type(stock.learner)
    stock.learner.load_state_dict(copy.deepcopy(ours.learner.state_dict()))
    sampled, before = ours.learner.sample(ours.replay, 4), weights(ours)
    ours.learner.figures()
    for trainer in (ours, stock):
        torch.manual_seed(1)
        np.random.seed(1)
        trainer.learner.set_progress(1.0)
        trainer.learner.update(copy.deepcopy(sampled))
    assert ours.learner.figures() == pytest.approx(stock.learner.figures(), rel=1e-3, abs=1e-6)
    torch.testing.assert_close(weights(ours), weights(stock), rtol=1e-3, atol=2e-5)
    assert not any(torch.equal(before[name], now) for name, now in weights(ours).items() if name.endswith("0.weight"))
    torch.testing.assert_close(*(trainer.learner.state_dict()["log_ent_coef"] for trainer in (ours, stock)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algo", ["sac", "td3", "dqn", "ppo"])
def test_a_cuda_graph_equals_eager_calls(algo, monkeypatch):
    def learn():
        # The rate falls long after capture.
        return small(algo, device="cuda", agent={"final_rate": 0.1}).learn(800)

    graphed = learn()
    monkeypatch.setattr("latentpilot.ae.device._EAGER_CALLS", float("inf"))
    eager = learn()
    assert graphed.learner._graphed_update._graphs and not eager.learner._graphed_update._graphs
    torch.testing.assert_close(weights(graphed), weights(eager), rtol=0, atol=0)


def test_gradients_in_bfloat16_are_close_to_the_exact_ones(monkeypatch):
    monkeypatch.setattr("latentpilot.control.learners.fast.mlp._NARROW", 32)

    def gradients(threshold):
        monkeypatch.setattr("latentpilot.control.learners.fast.mlp._BFLOAT16_FROM", threshold)
        model = ToyTrainer(Echo, "sac", hidden=[64, 64], batch_size=256, learning_rate=1e-9).learn(8).learner.model
        return [torch.cat([each.grad.ravel() for each in part.parameters()]) for part in (model.actor, model.critic)]

    for exact, rounded in zip(gradients(np.inf), gradients(256 * 64 * 64), strict=True):
        assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()


def test_a_clamped_log_std_gets_no_gradient():
    trainer = ToyTrainer(Echo, "sac")
    bias = trainer.learner.model.actor.log_std.bias
    bias.data[0] = 5
    trainer.learn(64)
    assert bias.grad[0] == 0 and bias.grad[1] != 0


def test_layer_norm_is_in_the_critics_hidden_layers_only():
    model = ToyTrainer(Echo, "sac").learner.model
    assert [type(layer) for layer in model.actor.latent_pi] == [nn.Linear, nn.ReLU] * 2
    for network in (*model.critic.q_networks, *model.critic_target.q_networks):
        assert [type(layer) for layer in network] == [nn.Linear, nn.LayerNorm, nn.ReLU] * 2 + [nn.Linear]


def test_a_layer_that_a_policy_cannot_hold_is_an_error():
    learner = ToyTrainer(Echo, "sac", stock=True).learner
    learner.model.actor.latent_pi.insert(1, nn.LayerNorm(32))
    with pytest.raises(TypeError, match="LayerNorm"):
        learner.policy()


def test_exploration_matches_predict():
    learner = ToyTrainer(Echo, "sac").learn(80).learner
    torch.manual_seed(2)
    choices, random = learner.act(STATES[:2])
    torch.manual_seed(2)
    np.testing.assert_allclose(choices, learner.model.predict(STATES[:2])[0], atol=1e-6)
    assert not random.any()


@pytest.mark.parametrize("space", [CLASSES, SEVERAL], ids=str)
def test_ppo_draws_from_the_stock_distribution(space):
    learner = small("ppo", signs(space), envs=64).learner
    bias = learner.model.policy.action_net.bias.data
    bias.copy_(torch.linspace(-1, 1.5, len(bias)))
    ours = np.concatenate([learner.act(np.zeros((64, 5), np.float32)).choices for _ in range(100)])
    stock = learner.model.predict(np.zeros((20_000, 5)))[0].reshape(20_000, -1)
    for choice in range(4):
        np.testing.assert_allclose((ours == choice).mean(0), (stock == choice).mean(0), atol=0.03)


def test_a_rollout_matches_the_one_that_stock_ppo_collects():
    # Both draw a Box's noise alike, so one seed gives the same actions.
    ours = small("ppo", learning_rate=1e-12)
    settings = {"n_steps": 64, "gamma": 0.98, "gae_lambda": 0.9, "policy_kwargs": {"net_arch": [32, 24]}}
    stock = PPO("MlpPolicy", DummyVecEnv([signs(BOX)] * 2), device="cpu", **settings)
    stock.policy.load_state_dict(weights(ours))
    stock.env.seed(100)
    _, callback = stock._setup_learn(1000)
    torch.manual_seed(0)
    stock.collect_rollouts(stock.env, callback, stock.rollout_buffer, 64)
    torch.manual_seed(0)
    buffer = ours.learn(130).learner.model.rollout_buffer
    for name in ("observations", "actions", "episode_starts", "values", "log_probs", "advantages", "returns"):
        np.testing.assert_allclose(getattr(buffer, name), getattr(stock.rollout_buffer, name), atol=1e-5, err_msg=name)


def test_a_recurrent_rollout_is_appraised_as_its_sequences_are():
    trainer = small("recurrent-ppo", learning_rate=1e-12).learn(130)
    model = trainer.learner.model
    for batch in model.rollout_buffer.get(32):
        evaluated = model.policy.evaluate_actions(
            batch.observations, batch.actions, batch.lstm_states, batch.episode_starts
        )
        real = batch.mask > 0
        torch.testing.assert_close(evaluated[0].ravel()[real], batch.old_values[real])
        torch.testing.assert_close(evaluated[1][real], batch.old_log_prob[real])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algo", "space", "sde", "steps"),
    [
        ("sac", BOX, False, 800),
        ("td3", BOX, False, 800),
        ("ddpg", BOX, False, 600),
        ("dqn", spaces.Discrete(2), False, 800),
        ("tqc", BOX, False, 500),
        ("sac", BOX, True, 600),
        ("a2c", BOX, False, 2000),
        ("a2c", BOX, True, 3000),
        ("ppo", BOX, True, 1500),
        *[("ppo", space, False, 2000) for space in (BOX, CLASSES, SEVERAL, spaces.MultiBinary(2))],
        ("recurrent-ppo", spaces.Discrete(2), False, 1200),
    ],
    ids=str,
)
def test_each_algorithm_learns_and_its_policy_and_zip_act_as_it_does(tmp_path, algo, space, sde, steps, device):
    section = {"hidden": [16], "gamma": 0.1, "learning_rate": 5e-3}
    section |= ROLLOUT | {"lstm_size": 16, "batch_size": 64, "epochs": 6} if "ppo" in algo else {}
    section |= {} if algo in ALL[5:] else {"updates_per_step": 0.5}
    learner = ToyTrainer(signs(space), algo, 4, device=device, agent={"sde": sde}, **section).learn(steps, 3).learner
    learner.save(tmp_path / "model.zip")
    loaded, policy = stock_class(algo).load(tmp_path / "model.zip", device="cpu"), learner.policy()
    memory, state = policy.initial_memory(50), None
    for states in STATES.reshape(4, 50, 5):
        ours, memory = policy(torch.from_numpy(states), memory)
        theirs, state = loaded.predict(states, state, deterministic=True)
        np.testing.assert_allclose(ours.ravel(), theirs.ravel(), atol=1e-5)
    assert accuracy(loaded.predict) > 0.8


@pytest.mark.parametrize("algo", ALL)
def test_rewards_in_any_unit_give_the_same_weights(algo):
    def learn(factor):
        env = (lambda: Signs(CLASSES)) if algo == "dqn" else Echo
        return weights(small(algo, lambda: gym.wrappers.TransformReward(env(), lambda r: r * factor)).learn(140))

    usual = learn(1)
    for factor in (2.0**-20, 2.0**20):
        torch.testing.assert_close(learn(factor), usual, rtol=0, atol=0)
    assert not all(map(torch.equal, usual.values(), learn(-1).values()))


@pytest.mark.parametrize("algo", [*ALL, "her"])
def test_a_restored_learner_goes_on_bit_for_bit(tmp_path, algo):
    hindsight = Hindsight(1, lambda a, d, infos: np.abs(a - d).ravel()) if algo == "her" else None
    section = {} if algo in ALL[5:] else {"buffer_size": 70}
    first, second = (small(algo.replace("her", "sac"), seed=seed, hindsight=hindsight, **section) for seed in (0, 1))
    first.learn(100)
    state = {"learner": first.learner.state_dict(), "replay": first.replay.state_dict(), "random": random_state()}
    save_snapshot(tmp_path / "state", state)
    ends = []
    for trainer in (first, second):
        saved = load_snapshot(tmp_path / "state")
        if trainer is second:
            trainer.learner.load_state_dict(saved["learner"])
            trainer.replay.load_state_dict(saved["replay"])
        # As in a resumed run, an unfinished rollout is dropped.
        trainer.learner.distil(STATES[:0], STATES[:0])
        set_random_state(saved["random"])
        trainer.collector.steps, trainer.collector.resets = 100, 5
        ends.append(weights(trainer.learn(140)))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("algo", ALL)
def test_a_distilled_policy_answers_as_before_and_goes_on_learning(algo):
    trainer = small(algo, hidden=[32]).learn(140)
    old = np.random.default_rng(0).normal(size=(2400, 5)).astype(np.float32)
    new = old + 0.2 * np.roll(old, 1, 1)

    def answers(inputs):
        policy = trainer.learner.policy()
        if policy.lstm:
            return policy(torch.from_numpy(inputs), policy.initial_memory(len(inputs)))[1]
        return policy._outputs(torch.from_numpy(inputs))

    before, unprepared = answers(old), answers(new)
    trainer.learner.distil(old, new)
    after = answers(new)
    assert (after - before).square().mean() < 0.1 * (unprepared - before).square().mean()
    trainer.learn(140)
    assert not torch.equal(answers(new), after)


@pytest.mark.parametrize(("rate", "updates"), [(1, 140), (0.3, 42), (2.5, 350)])
def test_updates_follow_the_steps_and_run_while_the_envs_do(rate, updates):
    trainer = ToyTrainer(Echo, "sac", updates_per_step=rate, hidden=[8])
    trainer.collector.steps = 0
    send, receive, model, during = trainer.collector.send, trainer.collector.receive, trainer.learner.model, []
    trainer.collector.send = lambda decisions: (during.append(-model._n_updates), send(decisions))
    trainer.collector.receive = lambda: (during.append(model._n_updates), receive())[1]
    # Warming up ends after a fifth of the budget at the latest.
    trainer.learn(174)
    assert sum(during) == model._n_updates == pytest.approx(updates, abs=2 * rate + 1)


def test_lending_the_envs_out_leaves_no_false_transition():
    batch = ToyTrainer(Echo, "sac").learn(50, stages=5).replay
    both, actions, rewards, _ = (part[0] for part in batch.sample(1, 500, 0.9))
    expected = -(2 * actions - 2 * both[:500, :2]).abs().mean(1, keepdim=True)
    assert len(batch) == 50
    torch.testing.assert_close(rewards, expected * batch.scale.value())


def test_the_bar_for_keeping_a_policy_never_falls():
    best = Best()
    admitted = [best.admits([mean - 1.5, mean + 1.5], None) for mean in (10, 9, 8, 7, 11)]
    assert admitted == [True, True, False, False, True] and best.score == 11


WITHOUT_LATENTPILOT = """
import sys
sys.modules["latentpilot"] = None
import gymnasium as gym, numpy as np, stable_baselines3, torch
torch.set_num_threads(1)
box = lambda size: gym.spaces.Box(-1, 1, (size,))
class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (5,)), box(2)
    reset = lambda self, **_: (box(5).sample(), {})
    step = lambda self, _: (box(5).sample(), 0.0, False, False, {})
for name in sys.argv[1:]:
    model = getattr(stable_baselines3, name.upper()).load(name, Env(), device="cpu")
    np.save(name + ".npy", model.predict(np.eye(5), deterministic=True)[0])
    optimiser = (model.policy if name == "ppo" else model.critic).optimizer
    before = {int(state["step"]) for state in optimiser.state.values()}
    model.learn(5, reset_num_timesteps=False)
    assert 0 < max(before) < min(int(state["step"]) for state in optimiser.state.values())
"""


def test_a_zip_works_in_stock_sb3_without_latentpilot(tmp_path):
    learners = {algo: small(algo).learn(140).learner for algo in ("sac", "td3", "ppo")}
    for name, learner in learners.items():
        learner.save(tmp_path / name)
    command = [sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_LATENTPILOT, *learners]
    subprocess.run(command, cwd=tmp_path, check=True)
    for name, learner in learners.items():
        expected = learner.model.predict(np.eye(5), deterministic=True)[0]
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-6)
