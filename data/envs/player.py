"""Plays one env as its recipe says: frames out, mapped and repeated actions in."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..errors import Fault, FaultError, LatentpilotError
from ..realtime.guard import Applied, Guard
from ..realtime.limit import hands_off
from ..schema import ACHIEVED, DESIRED, INFO, RENDER, STATE, Observation, Schema, checksum, leaves
from .actions import ActionMap, map_actions
from .drawing import Drawing, render
from .goal_reward import GoalReward, pack_info, unpack_info
from .inputs import breaches, camera_note, infer_schema, state_schema
from .make import time_limit
from .recipe import Recipe

# In decisions. No episode is cut off within a time limit of this length, and none goes on longer without one.
LONGEST = 10_000
# An episode has stalled when it has paid nothing for the first of these, and then shown nothing new for the second.
_UNPAID, _STALE = 200, 300


class Description(NamedTuple):
    """What a built env turned out to be."""

    schema: Schema
    actions: ActionMap
    time_limit: int | None
    fps: float | None
    computes_reward: bool
    # For the user, if the camera was a guess.
    note: str | None


class Episode(NamedTuple):
    """A finished episode: the env's own return, its length in env steps, and its `is_success` if it has one."""

    total_reward: float
    length: int
    success: bool | None


def success_rate(episodes: Sequence[Episode]) -> float | None:
    """None if the env never says. Some say so only when they succeed."""
    said = any(episode.success is not None for episode in episodes)
    return sum(bool(episode.success) for episode in episodes) / len(episodes) if said else None


class Outcome(NamedTuple):
    """What one decision led to. `steps` counts the env's own steps. `info` is the last one's, if asked for."""

    reward: float = 0.0
    steps: int = 0
    terminated: bool = False
    episode: Episode | None = None
    info: bytes | None = None
    # In real time, where the action may differ from the one that was chosen.
    applied: Applied | None = None
    # The reward before `env.reward_cap`.
    unshaped: float = 0.0
    # Whether the episode was cut off, because it had stalled or would not end.
    cut: bool = False


def copied(parts: Observation) -> Observation:
    return {key: value if isinstance(value, bytes) else value.copy() for key, value in parts.items()}


class View(NamedTuple):
    """One moment of an env: the agent's inputs, and the state that is hidden from it."""

    observation: Observation
    state: Observation


class Reply(NamedTuple):
    """In training, an env restarts by itself: `view` then opens the next episode, and `last` closed the old one."""

    view: View
    outcome: Outcome
    last: View | None = None

    def with_frames(self, slots: list[Observation]) -> "Reply":
        for view, frames in zip((self.view, self.last), slots, strict=True):
            if view is not None:
                view.observation.update(frames | view.observation)
        return self


class Cutoff:
    """Follows one episode. A stalled one is paid nothing, so cutting it off leaves its score as it would have been."""

    def __init__(self, limit: int | None, recipe: Recipe) -> None:
        self._most = max(LONGEST * recipe.repeat, limit or 0, recipe.max_episode_steps or 0)
        self._may_stall = limit is None or limit > LONGEST * recipe.repeat
        self._unpaid = self._stale = 0
        self._seen: set[int] = set()

    def see(self, observation: Observation) -> None:
        if self._may_stall and self._unpaid >= _UNPAID:
            moment = checksum(observation)
            self._stale = self._stale + 1 if moment in self._seen else 0
            self._seen.add(moment)

    def due(self, reward: float, length: int) -> bool:
        """After a decision that paid this, at this many env steps."""
        self._unpaid += 1
        if reward:
            self._unpaid = self._stale = 0
            self._seen.clear()
        return self._stale >= _STALE or length >= self._most


class Player:
    """One env behind the interface that collection, training and evaluation share. A real one has a `guard`."""

    def __init__(self, env: gym.Env[Any, Any], recipe: Recipe, guard: Guard | None = None, blind: bool = False) -> None:
        self.env, self._guard = env, guard
        self._reset, self._step = (guard.reset, guard.step) if guard else (env.reset, self._plain_step)
        self._recipe = recipe
        # Some envs know their spaces only after a reset. That moves a real one and reloads an Atari game, so those
        # are spared it if they declare a camera.
        spared = (guard or recipe.atari) and not any(name == RENDER or name.startswith(INFO) for name in recipe.observe)
        if not (spared and infer_schema(env.observation_space, recipe).cameras):
            self._info = self._reset(seed=0)[1]
        self._actions, self._limit = map_actions(env.action_space, recipe), time_limit(env)
        if blind:
            self._schema = state_schema(env.observation_space, recipe)
        else:
            self._schema = infer_schema(env.observation_space, recipe, self._sample_info, self._render)
        if not self._schema.keys:
            raise LatentpilotError(
                f"{recipe.id} has no image in its observation, and renders none. Put a camera image in the "
                'observation, or make render() return one for render_mode="rgb_array".'
            )
        self.with_info, self._states = False, dict(leaves(env.observation_space, STATE))
        self._drawing = Drawing(env, recipe.draw_method) if recipe.draw_method and recipe.repeat > 1 else None

    def _plain_step(self, choice: NDArray[Any]) -> tuple[Any, ...]:
        action = self._actions.to_env(choice)
        return self.env.step(self._actions.nested(action) if self._actions.nesting else action)

    def _sample_info(self) -> dict[str, Any]:
        if self._guard and self._guard.neutral is None:
            return self._info
        return self._info | self._step(hands_off(self._actions) if self._guard else np.zeros(self._actions.axes))[4]

    def _render(self) -> NDArray[Any] | None:
        with suppress(NotImplementedError):
            frame = render(self.env)
            return np.asarray(frame) if hasattr(frame, "__array__") else None

    def describe(self) -> Description:
        # Some envs, such as Pendulum, are filmed at another rate than they are stepped.
        period = getattr(self.env.unwrapped, "dt", None)
        fps = 1 / period if isinstance(period, float) and period > 0 else self.env.metadata.get("render_fps")
        fps = self._recipe.hz if self._guard else float(fps) if fps else None
        note = camera_note(self.env.observation_space, self._recipe, self._schema)
        computes_reward = self.env.has_wrapper_attr("compute_reward")
        return Description(self._schema, self._actions, self._limit, fps, computes_reward, note)

    def reset(self, seed: int | None, training: bool) -> None:
        self.training = training
        self._raw, self._info = self._reset(seed=seed)
        self._paid: float | None = None
        self._return, self._length, self._unrewarded = 0.0, 0, 0
        self._cutoff = Cutoff(self._limit, self._recipe)

    def step(self, choice: NDArray[Any]) -> Outcome:
        recipe = self._recipe
        total, steps, terminated, truncated, info = 0.0, 0, False, False, {}
        while steps < recipe.repeat and not (terminated or truncated):
            steps += 1
            step = partial(self._step, choice)
            result = self._drawing.skip(step) if self._drawing and steps < recipe.repeat else step()
            self._raw, reward, terminated, truncated, info = result
            self._info, self._paid = info, (reward := float(np.asarray(reward).item()))
            total += reward
            self._return += reward
            if self._guard and np.isfinite(choice).all():
                # A decision is one action, however far that was from the wish.
                choice = self._guard.choice
        if not math.isfinite(total):
            problem = f"{recipe.id} gave a reward of {total}."
            fix = "Nothing can be learned until it is finite: look for a division by zero or a diverging simulation."
            raise FaultError(Fault("reward", problem, fix, fatal=True))
        self._length += steps
        self._unrewarded = 0 if total > 0 else self._unrewarded + 1
        short = 0 < recipe.patience <= self._unrewarded or 0 < recipe.cut * recipe.repeat <= self._length
        ended = terminated or truncated or (self.training and short)
        cut = not ended and self._cutoff.due(total, self._length)
        shaped = min(total, recipe.reward_cap) if self.training and recipe.reward_cap else total
        packed = pack_info(info) if self.with_info else None
        applied = self._guard.take_applied() if self._guard else None
        success = bool(info["is_success"]) if (ended or cut) and "is_success" in info else None
        episode = Episode(self._return, self._length, success) if ended or cut else None
        terminal = bool(terminated) and not (self.training and recipe.endless)
        return Outcome(shaped, steps, terminal, episode, packed, applied, total, cut)

    def observe(self) -> Observation:
        """The agent's inputs. Behind a rendered frame, the env's state is among them only if it was asked for."""
        observation = self._select()
        self._cutoff.see(observation)
        return observation

    def _select(self) -> Observation:
        raw = self._drawing.finish(self._raw) if self._drawing else self._raw
        return self._schema.select(raw, self._info, render(self.env) if self._schema.rendered else None)

    @cached_property
    def _goal_reward(self) -> GoalReward:
        return GoalReward(self.env.get_wrapper_attr("compute_reward"), self._states[ACHIEVED])

    def goal_rewards(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Sequence[bytes]) -> NDArray[Any]:
        return self._goal_reward(achieved, desired, [unpack_info(info) for info in infos])

    def goal_faults(self) -> list[Fault]:
        """Whether `compute_reward` fails to give the reward that the latest step paid."""
        if self._paid is None or ACHIEVED not in self._schema.sensors or not self._schema.goals:
            return []
        if not self.env.has_wrapper_attr("compute_reward"):
            return []
        achieved, desired = (np.asarray(self._raw[key])[None] for key in (ACHIEVED, DESIRED))
        try:
            computed = float(self.goal_rewards(achieved, desired, [pack_info(self._info)])[0])
        except LatentpilotError as error:
            return [Fault("goal", f"In {self._recipe.id}: {str(error).splitlines()[0]}.", str(error).splitlines()[-1])]
        if math.isclose(computed, self._paid, rel_tol=1e-3, abs_tol=1e-5):
            return []
        problem = (
            f"In {self._recipe.id}, step paid {self._paid:g}, but compute_reward gives {computed:g} for that step."
        )
        fix = "--her learns from compute_reward alone. Make step return compute_reward(achieved, desired, info)."
        return [Fault("goal", problem, fix)]

    def breaches(self) -> list[Fault]:
        """Where the observation is not what the env declares. A rendered frame and info are not declared at all."""
        keys = [key for key in self._schema.keys if key != self._schema.render_key and not key.startswith(INFO)]
        observation = self._select() if keys else {}
        declared = {key: observation[key] for key in keys}
        return breaches(declared, self.env.observation_space, self._schema, self._recipe.id) + self.goal_faults()

    def state(self) -> Observation:
        """The state behind a rendered frame, for probes to read from a dataset: the parts of their declared size."""
        state = {}
        for key, value in leaves(self._raw, STATE, self._states) if self._schema.rendered else ():
            with suppress(KeyError, ValueError):
                if (shape := self._states[key].shape) is not None and (part := np.asarray(value)).dtype.kind in "biuf":
                    state[key] = part.reshape(shape)
        return state

    def picture(self) -> NDArray[Any] | None:
        """The env's own picture for people, if it has one."""
        return self._render() if self.env.render_mode == "rgb_array" else None
