"""Builds the algorithm that the settings ask for, and copies its policy out."""

from fractions import Fraction

import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from ...data.envs.actions import ActionMap
from ...data.errors import LatentpilotError
from ..policy import Policy
from ..settings import Settings
from .ppo import FastPPO
from .sac import FastSAC

Model = FastSAC | FastPPO


def choose_algorithm(settings: Settings, actions: ActionMap) -> str:
    algo = settings.agent.algo or ("ppo" if actions.classes else "sac")
    if algo == "sac" and actions.classes:
        raise LatentpilotError(
            f"SAC needs continuous actions, but {settings.env.id} has discrete ones. Use --algo ppo."
        )
    return algo


def build_model(venv: VecEnv, settings: Settings, actions: ActionMap, seed: int, device: torch.device) -> Model:
    if choose_algorithm(settings, actions) == "sac":
        sac = settings.sac
        updates = Fraction(sac.updates_per_step * venv.num_envs).limit_denominator(64)
        return FastSAC(
            "MlpPolicy",
            venv,
            learning_rate=sac.learning_rate,
            buffer_size=sac.buffer_size,
            learning_starts=sac.learning_starts,
            batch_size=sac.batch_size,
            tau=sac.tau,
            gamma=sac.gamma,
            train_freq=updates.denominator,
            gradient_steps=max(1, updates.numerator),
            n_steps=sac.n_steps,
            ent_coef=f"auto_{sac.initial_entropy_weight}",
            target_entropy="auto" if sac.target_entropy is None else sac.target_entropy,
            policy_kwargs={"net_arch": list(sac.hidden)},
            layer_norm=sac.layer_norm,
            reward_scale=sac.reward_scale,
            seed=seed,
            device=device,
        )
    ppo = settings.ppo
    return FastPPO(
        "MlpPolicy",
        venv,
        learning_rate=ppo.learning_rate,
        n_steps=max(2, ppo.rollout // venv.num_envs),
        batch_size=max(2, ppo.batch_size),
        n_epochs=ppo.epochs,
        gamma=ppo.gamma,
        gae_lambda=ppo.gae_lambda,
        clip_range=ppo.clip_range,
        ent_coef=ppo.entropy_weight,
        vf_coef=ppo.value_weight,
        max_grad_norm=ppo.max_grad_norm,
        policy_kwargs={"net_arch": list(ppo.hidden), "activation_fn": nn.ReLU if ppo.activation == "relu" else nn.Tanh},
        seed=seed,
        device=device,
    )


def greedy_policy(model: Model, actions: ActionMap) -> Policy:
    """A copy of the model's deterministic policy as it is now."""
    if isinstance(model, FastSAC):
        modules, head = [*model.actor.latent_pi, model.actor.mu], "tanh"
    else:
        modules = [*model.policy.mlp_extractor.policy_net, model.policy.action_net]
        head = "argmax" if actions.classes else "clip"
    layers = [(module.weight, module.bias) for module in modules if isinstance(module, nn.Linear)]
    activation = "relu" if model.policy.activation_fn is nn.ReLU else "tanh"
    return Policy(layers, activation, head, actions.classes)
