"""Carries an algorithm's networks and replay over to the inputs of a refreshed encoder."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from ...ae.training.calibrate import spread_over
from .off_policy import OffPolicy

# Distilling takes a step for each so many moments, up to a limit.
_MOMENTS_A_STEP, _MOST_STEPS = 4, 600
_ROWS, _RATE, _WARM_UP_STEPS = 256, 1e-3, 20
_MOST_PAIRS = 20_000
_BATCH = 1 << 16


def transplant(model: BaseAlgorithm, old: NDArray[np.float32], new: NDArray[np.float32]) -> None:
    """`old` and `new` are the inputs that the two encoders give for the same moments."""
    pairs = spread_over(np.arange(len(old)), _MOST_PAIRS)
    before, after = (torch.from_numpy(inputs[pairs]).to(model.device) for inputs in (old, new))
    if isinstance(model, OffPolicy):
        _rewrite(model.replay.inputs_held(), old, new)
    _distil(model, before, after)


def _rewrite(stored: Tensor, old: NDArray[np.float32], new: NDArray[np.float32]) -> None:
    """A replay holds exact copies of inputs. Those whose frames are gone keep their latents, which were anchored."""
    moment = {row.tobytes(): index for index, row in enumerate(old)}
    for part in stored.split(_BATCH):
        found = np.array([moment.get(row.tobytes(), -1) for row in part.cpu().numpy()])
        part[torch.from_numpy(found >= 0)] = torch.from_numpy(new[found[found >= 0]]).to(part.device)


def _outputs(model: BaseAlgorithm, inputs: Tensor, actions: Tensor | None) -> list[Tensor]:
    """What each network makes of the inputs. The first is the policy's."""
    policy: Any = model.policy
    if isinstance(model, DQN):
        values = policy.q_net(inputs)
        # The differences between actions are tiny beside the values, and they are what decides.
        return [values - values.mean(1, keepdim=True), values.mean(1)]
    if not isinstance(model, OffPolicy):
        acting, judging = policy.mlp_extractor(inputs)
        return [policy.action_net(acting), policy.value_net(judging)]
    if isinstance(model, TD3):
        outputs = [policy.actor(inputs)]
    else:
        hidden = policy.actor.latent_pi(inputs)
        outputs = [policy.actor.mu(hidden), *([] if model.use_sde else [policy.actor.log_std(hidden)])]
    if actions is None:
        return outputs
    values = policy.critic(inputs, actions)
    return [*outputs, *(values.unbind(1) if isinstance(values, Tensor) else values)]


def _distil(model: BaseAlgorithm, before: Tensor, after: Tensor) -> None:
    policy: Any = model.policy
    actions = None
    with torch.no_grad():
        if hasattr(policy, "critic"):
            greedy = policy.actor(before) if isinstance(model, TD3) else _outputs(model, before, None)[0].tanh()
            actions = (greedy + 0.5 * torch.randn_like(greedy)).clamp(-1, 1)
        wanted = _outputs(model, before, actions)
    spreads = [output.var(0).mean().nan_to_num() + 1e-8 for output in wanted]
    weights = list(policy.parameters())
    optimiser = torch.optim.Adam(weights, _RATE, fused=True)
    steps = min(_MOST_STEPS, len(after) // _MOMENTS_A_STEP)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
        rows = torch.randint(len(after), (_ROWS,), device=after.device)
        given = _outputs(model, after[rows], None if actions is None else actions[rows])
        errors = [(x - y[rows]).square().mean() / spread for x, y, spread in zip(given, wanted, spreads, strict=True)]
        # The hand-written updates keep their gradients in these very tensors.
        optimiser.zero_grad(set_to_none=False)
        torch.stack(errors).sum().backward()
        optimiser.step()
    for name in ("actor", "critic", "q_net"):
        if target := getattr(policy, f"{name}_target", None):
            target.load_state_dict(getattr(policy, name).state_dict())
