"""A learner whose networks are those of a stock Stable-Baselines3 model, so that it can be saved as one."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.utils import ConstantSchedule
from torch import Tensor, nn

from ..agent.policy import Head, Layer, Policy
from ..config.settings import Settings
from .fast.mlp import FlatAdam
from .learner import Learner

# Decisions for which gSDE keeps its noise.
SDE_STEPS = 8
# Distilling takes a step for each so many rows, up to a limit.
_ROWS_A_STEP, _MOST_STEPS = 4, 600
_ROWS, _RATE, _WARM_UP_STEPS = 256, 1e-3, 20


class Sb3Learner(Learner):
    """The model has no env, and its own loop never runs. `classes` is as in `ActionMap`."""

    def __init__(self, model: Any, settings: Settings, classes: Sequence[int]) -> None:
        self.model, self.network, self._settings, self._classes = model, model.policy, settings, classes
        self._rng = np.random.default_rng([model.seed or 0, 1])
        self._steps = 0
        # Those of a hand-written update, which stand in for the model's own.
        self._optimisers: list[FlatAdam] = []

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, torch.float32)

    def _sde_due(self) -> bool:
        return self.model.use_sde and self._steps % SDE_STEPS == 0

    def _count_step(self) -> None:
        self._steps += 1
        self.model.num_timesteps += self.model.n_envs

    def _export(self, modules: Iterable[nn.Module], head: Head, lstm: Layer | None = None) -> Policy:
        modules, activation = list(modules), self.model.policy.activation_fn
        # The last Tanh is the head.
        body = modules[:-1] if head == "tanh" and isinstance(modules[-1], nn.Tanh) else modules
        if [type(module) for module in body] != [nn.Linear, activation] * (len(body) // 2) + [nn.Linear]:
            raise TypeError(f"A policy cannot hold these layers: {modules}")
        layers: Any = [(module.weight, module.bias) for module in body[::2]]
        return Policy(layers, {nn.ReLU: "relu", nn.Tanh: "tanh"}[activation], head, self._classes, lstm)  # pyright: ignore[reportArgumentType]

    def set_progress(self, used: float) -> None:
        final = self._settings.agent.final_rate
        rate = self.model.learning_rate * min(1.0, final + 2 * (1 - final) * (1 - used))
        self.model.lr_schedule = ConstantSchedule(rate)
        for optimiser in self._optimisers:
            optimiser.set_rate(rate)

    def figures(self) -> dict[str, float]:
        """Those of the updates since the last call, by Stable-Baselines3's log names."""
        figures = dict(self.model.logger.name_to_value)
        self.model.logger.dump()
        updated = {"train/learning_rate": self.model.lr_schedule(1.0), "train/n_updates": self.model._n_updates}
        return figures | updated if figures else {}

    def save(self, path: Path) -> None:
        """Write a zip that the stock class loads."""
        for optimiser in self._optimisers:
            optimiser.publish()
        self.model.save(path)

    def state_dict(self) -> dict[str, Any]:
        for optimiser in self._optimisers:
            optimiser.publish()
        return {
            "parameters": self.model.get_parameters(),
            "log_ent_coef": getattr(self.model, "log_ent_coef", None),
            "counters": {"num_timesteps": self.model.num_timesteps, "_n_updates": self.model._n_updates},
            "random_actions": self._rng.bit_generator.state,
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.set_parameters(state["parameters"])
        if state["log_ent_coef"] is not None:
            self.model.log_ent_coef.copy_(state["log_ent_coef"])
        self.model.num_timesteps, self.model._n_updates = (
            state["counters"][n] for n in ("num_timesteps", "_n_updates")
        )
        self._rng.bit_generator.state = state["random_actions"]
        for optimiser in self._optimisers:
            optimiser.adopt()

    @abstractmethod
    def _answers(self, inputs: Tensor, actions: Tensor) -> list[Tensor]:
        """What each network makes of the inputs, and critics of these actions."""

    def _probes(self, inputs: Tensor) -> Tensor:
        """The actions to ask critics about."""
        return inputs[:, :0]

    def distil(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        """Teach every network to answer a refreshed encoder's inputs as it did the old one's for the same frames."""
        old, new, steps = self._tensor(before), self._tensor(after), min(_MOST_STEPS, len(after) // _ROWS_A_STEP)
        if not steps:
            return
        with torch.no_grad():
            actions = self._probes(old)
            wanted = self._answers(old, actions)
        spreads = [answer.var(0).mean().nan_to_num() + 1e-8 for answer in wanted]
        optimiser = torch.optim.Adam(self.network.parameters(), _RATE, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
            rows = torch.randint(len(new), (_ROWS,), device=new.device)
            given = zip(self._answers(new[rows], actions[rows]), wanted, spreads, strict=True)
            # The hand-written updates keep their gradients in these very tensors.
            optimiser.zero_grad(set_to_none=False)
            torch.stack(
                [(ours - theirs[rows]).square().mean() / spread for ours, theirs, spread in given]
            ).sum().backward()
            optimiser.step()
        for name in ("actor", "critic", "q_net"):
            if target := getattr(self.network, f"{name}_target", None):
                target.load_state_dict(getattr(self.network, name).state_dict())
