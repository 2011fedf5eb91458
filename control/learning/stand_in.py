"""What the fast algorithms share: a hand-written update that stands in for SB3's, and leaves no trace in a zip."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from .adam import FlatAdam
from .mlp import ACTIVATIONS


class _Optimising(Protocol):
    @property
    def optimisers(self) -> Sequence[FlatAdam]: ...


Learner = TypeVar("Learner", bound=_Optimising)


def refusal(model: BaseAlgorithm, feature: str) -> ValueError:
    return ValueError(f"{type(model).__name__} does not support {feature}. Use the stock SB3 algorithm for that.")


def check_observations(model: BaseAlgorithm, env: Any) -> None:
    """Called before SB3's constructor, whose advice for a Dict would lead to a policy that is refused too."""
    space = getattr(env, "observation_space", None)
    if space is not None and not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        raise refusal(model, f"observations other than one flat Box, such as {space}")


class StandIn(BaseAlgorithm, Generic[Learner]):
    """Keeps a learner, which computes on the stock policy's own memory, in step with saving and loading."""

    _built: Learner | None = None

    @abstractmethod
    def _build_learner(self) -> Learner: ...

    @property
    def _learner(self) -> Learner:
        # Built on first use, because `load` replaces tensors after `_setup_model`.
        if self._built is None:
            self._built = self._build_learner()
        return self._built

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        self._publish()
        return super().get_parameters()

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        self._drop_learner()
        super().set_parameters(*args, **kwargs)

    def _drop_learner(self) -> None:
        self._publish()
        self._built = None

    def _publish(self) -> None:
        if self._built is not None:
            for optimiser in self._built.optimisers:
                optimiser.publish()

    def _follow_schedule(self) -> None:
        rate = self.lr_schedule(self._current_progress_remaining)
        self.logger.record("train/learning_rate", rate)
        for optimiser in self._learner.optimisers:
            optimiser.set_rate(rate)

    def _excluded_save_params(self) -> list[str]:
        # Loading rebuilds the schedule from `learning_rate`, and one that was swapped in may not pickle.
        return [*super()._excluded_save_params(), "_built", "lr_schedule"]

    def _check_settings(self) -> None:
        check_observations(self, self)
        # By name, because a class that was pickled by value comes back as another object.
        if self.policy_class.__name__ not in (self.policy_aliases["MlpPolicy"].__name__, "LayerNormPolicy"):
            raise refusal(self, f'policies other than "MlpPolicy", such as {self.policy_class.__name__}')
        options = self.policy_kwargs
        if self.use_sde:
            raise refusal(self, "gSDE (use_sde=True)")
        if (activation := options.get("activation_fn", nn.ReLU)) not in ACTIVATIONS:
            raise refusal(self, f"activations other than ReLU and Tanh, such as {activation}")
        if options.get("features_extractor_class", FlattenExtractor) is not FlattenExtractor:
            raise refusal(self, "a features extractor")
        if options.get("optimizer_class", torch.optim.Adam) is not torch.optim.Adam:
            raise refusal(self, "optimisers other than Adam")
        for option in ("amsgrad", "decoupled_weight_decay"):
            if (options.get("optimizer_kwargs") or {}).get(option):
                raise refusal(self, f"Adam's {option}")
