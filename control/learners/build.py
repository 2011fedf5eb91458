"""Chooses the algorithm that the settings ask for, and builds its learner."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError, import_extra
from ..config.settings import A2cSettings, Algo, PpoSettings, ReplaySettings, Settings, section_name
from .fast.off_policy import DqnLearner, SacLearner, Td3Learner
from .fast.ppo import PpoLearner
from .off_policy import Batches, OffPolicyLearner
from .on_policy import OnPolicyLearner, RecurrentLearner
from .sb3_learner import SDE_STEPS, Sb3Learner

_HAND_WRITTEN = {"sac": SacLearner, "td3": Td3Learner, "ddpg": Td3Learner, "dqn": DqnLearner, "ppo": PpoLearner}
_ON_POLICY = "ppo", "a2c", "recurrent-ppo"
_DRIVES = {
    "box": ("sac", "td3", "ddpg", "tqc", *_ON_POLICY),
    "discrete": ("ppo", "dqn", "a2c", "recurrent-ppo"),
    "multi_discrete": _ON_POLICY,
}
_ACTIONS = {"box": "continuous actions", "discrete": "discrete actions", "multi_discrete": "several discrete actions"}
_WITH_SDE = "sac", "tqc", *_ON_POLICY


def choose_algorithm(settings: Settings, actions: ActionMap, demos: bool = False) -> Algo:
    """The algorithm that was asked for, or the first that can do the job."""
    agent = settings.agent
    needs = [(f"drive the {_ACTIONS[actions.kind]} of {settings.env.id}", _DRIVES[actions.kind])]
    if settings.env.realtime and (agent.her or agent.sde):
        raise LatentpilotError(f"{'--her' if agent.her else 'agent.sde'} cannot be used in real time.")
    if agent.her or demos or settings.env.realtime:
        replayers = [algo for algo in get_args(Algo) if algo not in _ON_POLICY]
        option = "--her" if agent.her else "--demos" if demos else "--realtime"
        needs.append((f"learn from a replay, as {option} needs", tuple(replayers)))
    if agent.sde:
        needs.append(("explore with gSDE, which takes continuous actions", _WITH_SDE * (actions.kind == "box")))
    able: list[Any] = [algo for algo in needs[0][1] if all(algo in algos for _, algos in needs)]
    if not able:
        raise LatentpilotError(f"No algorithm can {' and '.join(job for job, _ in needs)}.")
    algo = agent.algo or able[0]
    if algo not in able:
        job = next(job for job, algos in needs if algo not in algos)
        raise LatentpilotError(
            f"{algo.upper()} cannot {job}. Use --algo {', '.join(able[:-1]) + ' or ' * (len(able) > 1)}{able[-1]}."
        )
    stock_class(algo)
    return algo


def replay_settings(settings: Settings, algo: Algo) -> ReplaySettings | None:
    return None if algo in _ON_POLICY else getattr(settings, section_name(algo))


def stock_class(algo: Algo) -> Any:
    name = "RecurrentPPO" if algo == "recurrent-ppo" else algo.upper()
    return getattr(stable_baselines3, name, None) or getattr(
        import_extra("sb3_contrib", "contrib", f"--algo {algo}"), name
    )


@cache
def _with_layer_norm(policy: Any) -> Any:
    """A policy class whose critics normalise their hidden layers."""

    # A local class is pickled by value, so that its zip loads where latentpilot is not installed.
    class LayerNormPolicy(policy):
        def make_critic(self, features_extractor: Any = None) -> Any:
            critic = super().make_critic(features_extractor)
            for network in critic.q_networks:
                for index in range(len(network) - 2, 0, -2):
                    network.insert(index, nn.LayerNorm(network[index - 1].out_features))
            return critic.to(self.device)

    return LayerNormPolicy


def build_learner(
    settings: Settings,
    algo: Algo,
    width: int,
    actions: ActionMap,
    envs: int,
    seed: int,
    device: torch.device,
    stock_policy: Mapping[str, Any] | None = None,
) -> Sb3Learner:
    """For inputs of `width` numbers. With `stock_policy`, which adds to `policy_kwargs`, the update is SB3's own."""
    kind, section = stock_class(algo), replay_settings(settings, algo)
    options = _off_policy(settings, algo, section, actions, envs) if section else _on_policy(settings, algo, envs)
    options["policy_kwargs"] |= stock_policy or {}
    policy = kind.policy_aliases["MlpLstmPolicy" if algo == "recurrent-ppo" else "MlpPolicy"]
    policy = _with_layer_norm(policy) if getattr(section, "layer_norm", False) else policy
    model = kind(policy, None, seed=seed, device=device, _init_setup_model=False, **options)
    model.observation_space, model.action_space = spaces.Box(-np.inf, np.inf, (width,)), actions.space
    model.n_envs = envs
    if section:
        model.replay_buffer = Batches()
    with warnings.catch_warnings():
        # That warning is about the cost of launching kernels, which CUDA graphs remove.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        model._setup_model()
    if section:
        # Left to choose its own buffer, a stock algorithm that loads the zip picks the one that suits `n_steps`.
        model.replay_buffer_class, model.replay_buffer_kwargs = None, {}
    model.set_logger(Logger(None, []))
    stock = OffPolicyLearner if section else RecurrentLearner if algo == "recurrent-ppo" else OnPolicyLearner
    learner: Any = stock if settings.agent.sde or stock_policy is not None else _HAND_WRITTEN.get(algo, stock)
    return learner(model, settings, actions.classes, *[section] * bool(section))


def _off_policy(
    settings: Settings, algo: Algo, section: ReplaySettings, actions: ActionMap, envs: int
) -> dict[str, Any]:
    shared = "learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "n_steps"
    options: dict[str, Any] = {name: getattr(section, name) for name in shared}
    options["policy_kwargs"] = {"net_arch": list(section.hidden)}
    if algo == "dqn":
        return options | {"target_update_interval": envs, "train_freq": 1}
    if algo in ("td3", "ddpg"):
        spread = np.full(actions.axes, settings.td3.noise)
        return options | {"action_noise": NormalActionNoise(0 * spread, spread)}
    if settings.agent.sde:
        options["policy_kwargs"] |= {"clip_mean": 0.0, "log_std_init": -2.0}
    target = settings.sac.target_entropy
    entropy = {
        "ent_coef": f"auto_{settings.sac.initial_entropy_weight}",
        "target_entropy": -actions.axes if target is None else target,
    }
    return options | entropy | {"use_sde": settings.agent.sde}


def _on_policy(settings: Settings, algo: Algo, envs: int) -> dict[str, Any]:
    section: PpoSettings | A2cSettings = settings.a2c if algo == "a2c" else settings.ppo
    activation = nn.ReLU if section.activation == "relu" else nn.Tanh
    options: dict[str, Any] = {
        "learning_rate": section.learning_rate,
        "n_steps": max(2, section.rollout // envs),
        "gamma": section.gamma,
        "gae_lambda": section.gae_lambda,
        "ent_coef": section.entropy_weight,
        "vf_coef": section.value_weight,
        "max_grad_norm": section.max_grad_norm,
        "policy_kwargs": {"net_arch": list(section.hidden), "activation_fn": activation},
    }
    if settings.agent.sde:
        options |= {"use_sde": True, "sde_sample_freq": SDE_STEPS}
        options["policy_kwargs"]["log_std_init"] = -2.0
    if algo == "a2c":
        return options | {"normalize_advantage": True}
    ppo = settings.ppo
    if algo == "recurrent-ppo":
        options["policy_kwargs"]["lstm_hidden_size"] = ppo.lstm_size
    return options | {"batch_size": max(2, ppo.batch_size), "n_epochs": ppo.epochs, "clip_range": ppo.clip_range}
