"""The VecEnv wrapper that turns frames into latents."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from ..ae.store import Encoders, encoders_for
from ..data.errors import LatentpilotError
from ..data.schema import Schema, infer_schema
from .policy_input import PolicyInput
from .settings import AgentSettings


class VecEncode(VecEnvWrapper):
    """Replaces each observation with a flat vector, on which any SB3 algorithm learns with "MlpPolicy".

    `encoder` is an `Encoder`, a path, or a dict of either by camera. The vector holds the latent, its changes over
    `history` frames, the last action and any other sensors; `history=1` gives the bare latent and the sensors.
    """

    def __init__(
        self, venv: VecEnv, encoder: Encoders, history: int = AgentSettings().history, schema: Schema | None = None
    ) -> None:
        schema = schema or infer_schema(venv.observation_space)
        if not schema.cameras:
            raise LatentpilotError(
                f"VecEncode found no image in the observation space {venv.observation_space}. To learn from rendered "
                "frames, wrap each env in gymnasium.wrappers.AddRenderObservation."
            )
        encoders = encoders_for(schema.cameras, encoder, "the env")
        self.policy_input = PolicyInput(schema, encoders, venv.action_space, history)
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (self.policy_input.size,), np.float32))
        self._state = self.policy_input.initial_state(self.num_envs)
        self._actions = np.zeros((self.num_envs, *self.policy_input.action_shape), np.float32)

    def reset(self) -> NDArray[np.float32]:
        observation = self.policy_input.schema.select(self.venv.reset())
        fresh = np.ones(self.num_envs, bool)
        inputs, self._state = self.policy_input.advance(observation, self._actions, self._state, fresh)
        return inputs.cpu().numpy()

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = np.array(actions, np.float32).reshape(self._actions.shape)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        raw, rewards, dones, infos = self.venv.step_wait()
        select = self.policy_input.schema.select
        observation, actions, state, fresh = select(raw), self._actions, self._state, np.array(dones, bool)
        # An ended episode's last observation joins the batch, with that episode's history.
        ended = [index for index in np.flatnonzero(fresh).tolist() if "terminal_observation" in infos[index]]
        if ended:
            lasts = [select(infos[index]["terminal_observation"]) for index in ended]
            observation = {
                key: np.concatenate([batch, [last[key] for last in lasts]], dtype=batch.dtype, casting="unsafe")
                for key, batch in observation.items()
            }
            actions, state = np.concatenate([actions, actions[ended]]), torch.cat([state, state[ended]])
            fresh = np.concatenate([fresh, np.zeros(len(ended), bool)])
        inputs, state = self.policy_input.advance(observation, actions, state, fresh)
        vectors, self._state = inputs.cpu().numpy(), state[: self.num_envs]
        infos = list(infos)
        for index, vector in zip(ended, vectors[self.num_envs :], strict=True):
            infos[index] = {**infos[index], "terminal_observation": vector}
        return vectors[: self.num_envs], rewards, dones, infos
