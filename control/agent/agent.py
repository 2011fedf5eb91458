"""A trained agent: raw observations in, the env's own actions out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...ae.device import torch_threads
from ...ae.encoder import Encoder
from ...data.envs.actions import ActionMap
from ...data.envs.drawing import as_frame
from ...data.envs.pool import EnvPool
from ...data.envs.recipe import Recipe
from ...data.errors import LatentpilotError
from ...data.realtime.limit import Limit
from ...data.schema import Observation, Schema
from ...data.system.stored import Count, Record
from .drift import NO_DRIFT, DriftDetector
from .policy import OnnxPolicy, Policy
from .policy_input import PolicyInput


class Interface(Record, frozen=True):
    """How an agent meets its env."""

    recipe: Recipe
    schema: Schema
    actions: ActionMap
    history: Count
    # The action range is that of a recording, as no env declared one.
    guessed_actions: bool = False


class Agent:
    """Call `reset` at each episode's start, and `act` at every step of the plain env.

    A `finished` policy, whose weights are not about to change, is run just as an exported file runs it.
    """

    def __init__(
        self, interface: Interface, encoders: Mapping[str, Encoder], policy: Policy, finished: bool = False
    ) -> None:
        self.interface, self.policy = interface, policy
        self.policy_input = PolicyInput(interface.schema, encoders, interface.actions.space, interface.history)
        self.drift_detector = DriftDetector.over(
            {key: self.policy_input.encoders[key] for key in self.policy_input.watched}
        )
        self.decide: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = OnnxPolicy(policy) if finished else policy
        self._pilot = Pilot(self)
        self.reset()

    def reset(self) -> None:
        self._pilot.reset()
        self._steps = 0

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, frame: Any = None) -> Any:
        """The env's action for its observation, or for its rendered frame if that is all that the agent learned from.

        An agent that observes values from `info`, or the rendered `frame` beside other inputs, needs those too.
        """
        if self._steps % self.interface.recipe.repeat == 0:
            self.choice = self._pilot.act(self._select(observation, info, frame))
        self._steps += 1
        return self.interface.actions.nested(self.interface.actions.to_env(self.choice))

    def _select(self, observation: Any, info: Mapping[str, Any] | None, frame: Any) -> Observation:
        return self.interface.schema.select(as_frame(observation), info, as_frame(frame))

    def margin(self) -> float:
        """By how little the latest discrete choice beat the next best, as a share of their scores."""
        return self.policy.margin(self._pilot.inputs, self._pilot.memory)

    @property
    def has_drift(self) -> bool:
        return self.drift_detector is not None

    def drift(self, observation: Any, info: Mapping[str, Any] | None = None, frame: Any = None) -> float:
        """How unlike the encoder's data the frames are: above 1, the agent is lost. It takes what `act` takes."""
        if self.drift_detector is None:
            raise LatentpilotError(NO_DRIFT)
        return self.drift_detector.score(self.interface.schema, self._select(observation, info, frame))

    def pilots(self, pool: EnvPool) -> list["Pilot"]:
        """One pilot per worker. Refuses an env with other cameras, sensors or actions than this agent knows."""
        ours, theirs, env = self.interface.schema, pool.schema, pool.recipe.id
        if ours.cameras.keys() != theirs.cameras.keys() or ours.unmeasured().sensors != theirs.sensors:
            expected, found = (", ".join([*schema.cameras, *schema.sensors]) for schema in (ours, theirs))
            raise LatentpilotError(f"The agent observes {expected}, but {env} gives {found}, or other sizes of them.")
        for key, encoder in self.policy_input.encoders.items():
            encoder.check_camera(theirs.cameras[key], key, env)
        own = self.interface.actions
        if pool.actions != own and not (self.interface.guessed_actions and own.shape == pool.actions.shape):
            raise LatentpilotError(
                f"{env} takes other actions than {self.interface.recipe.id}, where the agent learned."
            )
        return [Pilot(self, pool.actions) for _ in range(len(pool))]


class Pilot:
    """An agent's memory of one episode. It makes one decision per call; the caller repeats and maps it.

    The caller's map is `actions`, if that is not the agent's own.
    """

    def __init__(self, agent: Agent, actions: ActionMap | None = None) -> None:
        self._own = agent.interface.actions
        self._other = None if actions == self._own else actions
        self._input, self._policy, self._decide = agent.policy_input, agent.policy, agent.decide
        self._state = self._input.initial_state(1)
        self._choice = np.zeros((1, agent.interface.actions.axes), np.float32)
        self._fresh = np.ones(1, bool)
        self._limit = Limit(self._own, agent.interface.recipe) if agent.interface.recipe.realtime else None
        self.reset()

    def reset(self) -> None:
        self._fresh[0], self.memory = True, self._policy.initial_memory(1)
        if self._limit:
            self._limit.reset()

    def follow(self, choice: NDArray[Any]) -> None:
        """Note that this choice was applied in place of the latest."""
        self._choice = choice[None]

    def act(self, observation: Observation) -> NDArray[Any]:
        batch = {key: value[None] for key, value in observation.items()}
        # One thread is fastest for one frame, and gives the same bits in every program.
        with torch_threads(1):
            inputs, self._state = self._input.advance(batch, self._choice, self._state, self._fresh)
            self.inputs = inputs.cpu()
            choice, self.memory = self._decide(self.inputs, self.memory)
        self._choice, self._fresh[0] = choice.numpy(), False
        if self._limit:
            self.follow(self._limit(self._choice))
        if self._other:
            return self._other.from_env(np.array([self._own.to_env(self._choice)]))[0]
        return self._choice[0]
