"""The VecEnv wrapper that turns frames into latents."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ...ae.store import Encoders, encoders_for
from ...data.envs.goal_reward import GoalReward
from ...data.envs.inputs import infer_schema
from ...data.envs.recipe import Recipe
from ...data.errors import LatentpilotError
from ...data.schema import ACHIEVED, DESIRED, IMAGE, INFO, Observation, Schema, leaves
from ..agent.policy_input import PolicyInput
from ..config.settings import AgentSettings
from ..replay.hindsight import goal_reward

_GOAL_ENV_KEYS = "observation", ACHIEVED, DESIRED


class VecEncode(VecEnvWrapper):
    """Replaces each observation with a flat vector, on which any SB3 algorithm learns with "MlpPolicy".

    `encoder` is an `Encoder`, a path, or a dict of either by camera. The vector holds the latent, its changes over
    `history` frames, the last action and any other sensors; `history=1` gives the bare latent and the sensors.
    `observe` and `ignore` choose among the inputs, as the commands' options do.

    A goal env stays one, for HER and "MultiInputPolicy": the vector is its "observation", pictured goals become
    latents, and every reward comes from `compute_reward`. With `goals=False` it is flat, and keeps its own rewards.
    """

    def __init__(
        self,
        venv: VecEnv,
        encoder: Encoders,
        history: int = AgentSettings().history,
        schema: Schema | None = None,
        *,
        observe: Sequence[str] = (),
        ignore: Sequence[str] = (),
        goals: bool = True,
    ) -> None:
        if schema is None:
            observe, ignore = ((names,) if isinstance(names, str) else tuple(names) for names in (observe, ignore))
            recipe = Recipe("The env", observe=observe, ignore=ignore)
            schema = infer_schema(venv.observation_space, recipe, lambda: _sample_info(venv))
            if not schema.cameras:
                raise LatentpilotError(
                    f"VecEncode found no image in the observation space {venv.observation_space}. To learn from "
                    "rendered frames, wrap each env in gymnasium.wrappers.AddRenderObservation."
                )
        # Here a rendered frame arrives in the observation, and so may values from info.
        declared = dict(leaves(venv.observation_space, IMAGE))
        self._schema = replace(schema, rendered=False)
        self._reads_info = any(key.startswith(INFO) and key not in declared for key in schema.keys)
        encoders = encoders_for(schema.cameras, encoder, "the env")
        self.policy_input = inputs = PolicyInput(schema, encoders, venv.action_space, history)
        self._keyed, self._reward = goals and schema.goals, None
        space: spaces.Space[Any] = spaces.Box(-np.inf, np.inf, (inputs.size,), np.float32)
        if self._keyed:
            parts = self._split(np.zeros(inputs.size)).items()
            space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, part.shape, np.float32) for key, part in parts})
            if ACHIEVED in schema.cameras or venv.has_attr("compute_reward"):
                self._reward = goal_reward(inputs, GoalReward(self._ask_env, declared[ACHIEVED]))
        super().__init__(venv, space)
        self._state = inputs.initial_state(self.num_envs)
        self._actions = np.zeros((self.num_envs, *inputs.action_shape), np.float32)

    def reset(self) -> Any:
        observation = self._select(self.venv.reset(), self.unwrapped.reset_infos)
        fresh = np.ones(self.num_envs, bool)
        inputs, self._state = self.policy_input.advance(observation, self._actions, self._state, fresh)
        return self._split(inputs.numpy())

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = np.array(actions, np.float32).reshape(self._actions.shape)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        raw, rewards, dones, infos = self.venv.step_wait()
        infos = list(infos)
        actions, state, fresh = self._actions, self._state, np.array(dones, bool)
        opening = self.unwrapped.reset_infos if self._reads_info else infos
        observation = self._select(
            raw, [new if done else old for done, new, old in zip(fresh, opening, infos, strict=True)]
        )
        # An ended episode's last observation joins the batch, with that episode's history.
        ended = [index for index in np.flatnonzero(fresh).tolist() if "terminal_observation" in infos[index]]
        if ended:
            select = self._schema.select
            lasts = [select(infos[i]["terminal_observation"], infos[i] if self._reads_info else None) for i in ended]
            observation = {
                key: np.concatenate([batch, [last[key] for last in lasts]], dtype=batch.dtype, casting="unsafe")
                for key, batch in observation.items()
            }
            actions, state = np.concatenate([actions, actions[ended]]), torch.cat([state, state[ended]])
            fresh = np.concatenate([fresh, np.zeros(len(ended), bool)])
        inputs, state = self.policy_input.advance(observation, actions, state, fresh)
        vectors, self._state = inputs.numpy(), state[: self.num_envs]
        if self._reward:
            rows = np.arange(self.num_envs)
            rows[ended] = np.arange(self.num_envs, len(vectors))
            reached = self._split(vectors[rows])
            rewards = self._reward(reached[ACHIEVED], reached[DESIRED], infos)
        for index, vector in zip(ended, vectors[self.num_envs :], strict=True):
            infos[index] = {**infos[index], "terminal_observation": self._split(vector)}
        return self._split(vectors[: self.num_envs]), rewards, dones, infos

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """`compute_reward` takes goals as this wrapper gives them: the env itself would accept latents, wrongly."""
        if method_name != "compute_reward" or self._reward is None:
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        achieved, desired, infos = _goal_arguments(*args, **kwargs)
        if np.ndim(achieved) == 1:
            rewards = self._reward(np.array([achieved]), np.array([desired]), [infos or {}])[0]
        else:
            infos = [infos or {}] * len(achieved) if infos is None or isinstance(infos, Mapping) else infos
            rewards = self._reward(np.asarray(achieved), np.asarray(desired), infos)
        return [rewards for _ in self._get_indices(indices)]

    def _ask_env(self, *arguments: Any) -> Any:
        return self.venv.env_method("compute_reward", *arguments, indices=[0])[0]

    def _select(self, batch: Any, infos: Sequence[Mapping[str, Any]]) -> Observation:
        if not self._reads_info:
            return self._schema.select(batch)
        parts = dict(leaves(batch, IMAGE))
        rows = [
            self._schema.select({key: part[i] for key, part in parts.items()}, info) for i, info in enumerate(infos)
        ]
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}

    def _split(self, vectors: NDArray[Any]) -> Any:
        if not self._keyed:
            return vectors
        size = self.policy_input.goal_size
        return dict(zip(_GOAL_ENV_KEYS, np.split(vectors, [-2 * size, -size], axis=-1), strict=True))


def _goal_arguments(achieved_goal: Any, desired_goal: Any, info: Any = None) -> tuple[Any, Any, Any]:
    """By the names that goal envs give them."""
    return achieved_goal, desired_goal, info


def _sample_info(venv: VecEnv) -> dict[str, Any]:
    venv.reset()
    first = dict(venv.unwrapped.reset_infos[0])
    return first | venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)]))[3][0]
