"""Builds the algorithm that the settings ask for, and copies its policy out."""

from fractions import Fraction
from functools import cache
from typing import Any, get_args

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError, import_extra
from ..agent.policy import Policy
from ..config.settings import A2cSettings, Algo, PpoSettings, ReplaySettings, Settings, section_name
from .fast import FastDDPG, FastDQN, FastSAC, FastTD3
from .following import following
from .hindsight import Hindsight
from .off_policy import OffPolicy, with_layer_norm
from .ppo import FastPPO

_ON_POLICY = "ppo", "a2c", "recurrent-ppo"
_DRIVES = {
    "box": ("sac", "td3", "ddpg", "tqc", *_ON_POLICY),
    "discrete": ("ppo", "dqn", "a2c", "recurrent-ppo"),
    "multi_discrete": _ON_POLICY,
}
_ACTIONS = {"box": "continuous actions", "discrete": "discrete actions", "multi_discrete": "several discrete actions"}
_WITH_SDE = "sac", "tqc", *_ON_POLICY
# Decisions for which gSDE keeps its noise.
_SDE_STEPS = 8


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
    if algo in ("tqc", "recurrent-ppo"):
        _contrib(algo)
    return algo


def replay_settings(settings: Settings, algo: Algo) -> ReplaySettings | None:
    return None if algo in _ON_POLICY else getattr(settings, section_name(algo))


def _contrib(algo: str) -> Any:
    return import_extra("sb3_contrib", "contrib", f"--algo {algo}")


@cache
def _on_our_replay(stock: type) -> Any:
    """A stock algorithm with its own update."""
    return type(stock.__name__, (OffPolicy, stock), {})


def build_model(
    venv: VecEnv, settings: Settings, algo: Algo, seed: int, device: torch.device, hindsight: Hindsight | None = None
) -> BaseAlgorithm:
    section = replay_settings(settings, algo)
    if section is None:
        kind, options = _on_policy(venv, settings, algo)
    else:
        kind, options = _off_policy(venv, settings, algo, section)
        options |= {"hindsight": hindsight, "n_steps": 1} if hindsight else {}
    kind = following(kind, greedy_policy) if settings.env.realtime else kind
    return kind("MlpLstmPolicy" if algo == "recurrent-ppo" else "MlpPolicy", venv, seed=seed, device=device, **options)


def build_cnn_model(venv: VecEnv, settings: Settings, algo: Algo, seed: int, device: torch.device) -> BaseAlgorithm:
    """The stock algorithm with a CNN of its own, and otherwise the same settings. The caller scales the rewards."""
    section, several = replay_settings(settings, algo), isinstance(venv.observation_space, spaces.Dict)
    _, options = _off_policy(venv, settings, algo, section) if section else _on_policy(venv, settings, algo)
    name = "RecurrentPPO" if algo == "recurrent-ppo" else algo.upper()
    kind = getattr(stable_baselines3, name, None) or getattr(_contrib(algo), name)
    policy = kind.policy_aliases[f"{'MultiInput' if several else 'Cnn'}{'Lstm' * (algo == 'recurrent-ppo')}Policy"]
    policy = with_layer_norm(policy) if options.get("layer_norm") else policy
    options = {name: value for name, value in options.items() if name not in ("layer_norm", "reward_scale", "overlap")}
    # SB3 has no n-step returns for a Dict.
    return kind(policy, venv, seed=seed, device=device, **options | ({"n_steps": 1} if section and several else {}))


def _off_policy(venv: VecEnv, settings: Settings, algo: Algo, section: ReplaySettings) -> tuple[Any, dict[str, Any]]:
    sde = settings.agent.sde
    updates = Fraction(section.updates_per_step * venv.num_envs).limit_denominator(64)
    # gSDE draws new noise for each rollout, and in each update.
    stretch = _SDE_STEPS if sde else 1
    shared = "learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "n_steps", "reward_scale"
    options: dict[str, Any] = {name: getattr(section, name) for name in shared} | {
        "train_freq": stretch * updates.denominator,
        "gradient_steps": stretch * max(1, updates.numerator),
        "policy_kwargs": {"net_arch": list(section.hidden)},
    }
    if algo == "dqn":
        return FastDQN, options | {"target_update_interval": venv.num_envs}
    if algo in ("td3", "ddpg"):
        spread = np.full(venv.action_space.shape or (), settings.td3.noise)
        options |= {"layer_norm": settings.td3.layer_norm, "action_noise": NormalActionNoise(0 * spread, spread)}
        return FastTD3 if algo == "td3" else FastDDPG, options
    sac = settings.sac
    options |= {
        "ent_coef": f"auto_{sac.initial_entropy_weight}",
        "target_entropy": "auto" if sac.target_entropy is None else sac.target_entropy,
        "layer_norm": sac.layer_norm,
    }
    if sde:
        options |= {"use_sde": True, "overlap": False}
        options["policy_kwargs"] |= {"clip_mean": 0.0, "log_std_init": -2.0}
    return _on_our_replay(_contrib(algo).TQC) if algo == "tqc" else _on_our_replay(SAC) if sde else FastSAC, options


def _on_policy(venv: VecEnv, settings: Settings, algo: Algo) -> tuple[Any, dict[str, Any]]:
    section: PpoSettings | A2cSettings = settings.a2c if algo == "a2c" else settings.ppo
    activation = nn.ReLU if section.activation == "relu" else nn.Tanh
    options: dict[str, Any] = {
        "learning_rate": section.learning_rate,
        "n_steps": max(2, section.rollout // venv.num_envs),
        "gamma": section.gamma,
        "gae_lambda": section.gae_lambda,
        "ent_coef": section.entropy_weight,
        "vf_coef": section.value_weight,
        "max_grad_norm": section.max_grad_norm,
        "policy_kwargs": {"net_arch": list(section.hidden), "activation_fn": activation},
    }
    if settings.agent.sde:
        options |= {"use_sde": True, "sde_sample_freq": _SDE_STEPS}
        options["policy_kwargs"]["log_std_init"] = -2.0
    if algo == "a2c":
        return A2C, options | {"normalize_advantage": True}
    ppo = settings.ppo
    options |= {"batch_size": max(2, ppo.batch_size), "n_epochs": ppo.epochs, "clip_range": ppo.clip_range}
    if algo == "ppo":
        return PPO if settings.agent.sde else FastPPO, options
    options["policy_kwargs"]["lstm_hidden_size"] = ppo.lstm_size
    return _contrib(algo).RecurrentPPO, options


def end_episodes(model: BaseAlgorithm) -> None:
    """Give up the episodes in progress, so that the envs can be lent out. The next `learn` resets them."""
    if isinstance(model, OffPolicy):
        model.end_episodes()
    elif (replay := getattr(model, "replay_buffer", None)) and replay.size():
        # As time-outs, so that no n-step return reaches into the next episode.
        going = replay.dones[replay.pos - 1] == 0
        replay.dones[replay.pos - 1, going] = replay.timeouts[replay.pos - 1, going] = 1
    model._last_obs = None


def greedy_policy(model: BaseAlgorithm, actions: ActionMap) -> Policy:
    """A copy of the model's deterministic policy as it is now."""
    policy: Any = model.policy
    if isinstance(model, DQN):
        modules, head = policy.q_net.q_net, "argmax"
    elif isinstance(model, OffPolicy):
        modules, head = (
            policy.actor.mu if isinstance(model, TD3) else [*policy.actor.latent_pi, policy.actor.mu],
            "tanh",
        )
    else:
        modules, head = [*policy.mlp_extractor.policy_net, policy.action_net], "argmax" if actions.classes else "clip"
    layers = [(module.weight, module.bias) for module in modules if isinstance(module, nn.Linear)]
    gates = None
    if lstm := getattr(policy, "lstm_actor", None):
        gates = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1), lstm.bias_ih_l0 + lstm.bias_hh_l0
    return Policy(layers, "relu" if policy.activation_fn is nn.ReLU else "tanh", head, actions.classes, gates)
