"""A window in which a person drives a real env from the keyboard."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pygame
from numpy.typing import NDArray

from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.realtime.limit import Limit, hands_off
from ...data.schema import Observation
from ...data.spec import FrameSpec

if TYPE_CHECKING:
    from ...ae.encoder import Encoder

# For each axis, the keys that lower and raise it.
_PAIRS = ("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"), ("q", "e"), ("f", "r"), ("z", "x"), ("c", "v")
_DIGITS = "0123456789"
# A held key moves its axis from the middle to the end in this time.
_RAMP_SECONDS = 0.4
_TILE, _GAP, _LINE = 320, 12, 24
_BACKGROUND, _TEXT, _DIM, _ACTIVE = "#20242a", "#f0f0f0", "#a0a6ae", "#ffb347"


@contextmanager
def display() -> Iterator[None]:
    """Refuse a machine without a screen, before anything is set in motion."""
    os.environ.setdefault("XDG_RUNTIME_DIR", "/nonexistent")
    try:
        try:
            pygame.display.init()
            shown = pygame.display.get_driver() not in ("dummy", "offscreen")
        except pygame.error:
            shown = False
        if not shown:
            raise LatentpilotError("--teleop needs a screen for its window. Run it on a desktop, or through ssh -X.")
        pygame.font.init()
        yield
    finally:
        pygame.display.quit()


class Teleop:
    """An actor that shows each observation and reads the keys. With none held, or without focus, it lets go.

    Make it inside `display()`. With `encoders`, each camera's reconstruction is shown beside it.
    """

    def __init__(self, pool: EnvPool, encoders: Mapping[str, "Encoder"]) -> None:
        recipe, self._actions = pool.recipe, pool.actions
        self._cameras, self._encoders = pool.schema.cameras, encoders
        assert recipe.hz
        self._ramp = recipe.repeat / recipe.hz / _RAMP_SECONDS
        self._limit = Limit(self._actions, recipe)
        self._rest = self._limit.last
        if self._actions.kind == "discrete":
            count, most = self._actions.classes[0], len(_DIGITS)
            self._keys, legend = list(_DIGITS[:count]), f"keys 0 to {count - 1}"
        else:
            count, most = self._actions.axes, len(_PAIRS)
            self._keys = [key for pair in _PAIRS[:count] for key in pair]
            legend = ",  ".join("/".join(pair) for pair in _PAIRS[:count])
        if count > most:
            raise LatentpilotError(f"--teleop has keys for {most} actions, and {recipe.id} has {count}.")
        self._legend, self._closed = f"Drive with {legend}.  Esc ends.", False
        self._font = pygame.font.Font(None, _LINE)
        width = max((_TILE + _GAP) * (2 if encoders else 1) + _GAP, self._font.size(self._legend)[0] + 2 * _GAP)
        height = len(self._cameras) * (_LINE + _TILE + _GAP) + 2 * (_LINE + _GAP)
        self._screen = pygame.display.set_mode((width, height), pygame.SCALED * (len(self._cameras) > 2))
        pygame.display.set_caption("latentpilot teleop")
        # The first reconstruction is slow, or fails, so it is made before the env moves.
        self._draw({key: np.zeros(spec.shape, spec.dtype) for key, spec in self._cameras.items()})

    def closed(self) -> bool:
        return self._closed

    def reset(self) -> None:
        self._limit.reset()

    def act(self, observation: Observation) -> NDArray[Any]:
        self._draw(observation)
        for event in pygame.event.get():
            self._closed |= event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE)
        pressed = pygame.key.get_pressed()
        held = np.array([pressed[pygame.key.key_code(key)] for key in self._keys], int)
        if self._closed or not pygame.key.get_focused() or not held.any():
            self._limit.stop()
            self._show("neutral" if pygame.key.get_focused() else "neutral: click here to drive", _TEXT)
            return hands_off(self._actions)
        choice = self._limit(self._wish(held))
        self._show("action  " + "  ".join(f"{x:+.2g}" for x in np.ravel(self._actions.to_env(choice))), _ACTIVE)
        return choice

    def _wish(self, held: NDArray[Any]) -> NDArray[Any]:
        if self._actions.kind == "discrete":
            return np.flatnonzero(held)[:1]
        push, last = held[1::2] - held[::2], self._limit.last
        released = last if self._limit.holds else self._rest
        return np.where(push, last + push * (1 if self._actions.classes else self._ramp), released)

    def _draw(self, observation: Observation) -> None:
        self._screen.fill(_BACKGROUND)
        for row, (key, spec) in enumerate(self._cameras.items()):
            frames = spec.channels_last(observation[key][None])
            tiles = [(key, frames[0])]
            if encoder := self._encoders.get(key):
                tiles.append(("reconstruction", encoder.decode(encoder.encode(frames))[0]))
            for column, (label, frame) in enumerate(tiles):
                left, top = _GAP + column * (_TILE + _GAP), _GAP + row * (_LINE + _TILE + _GAP)
                self._screen.blit(self._font.render(label, True, _DIM), (left, top))
                self._screen.blit(_tile(frame, spec), (left, top + _LINE))

    def _show(self, status: str, colour: str) -> None:
        top = self._screen.get_height() - 2 * _LINE - _GAP // 2
        self._screen.blit(self._font.render(status, True, colour), (_GAP, top))
        self._screen.blit(self._font.render(self._legend, True, _DIM), (_GAP, top + _LINE))
        pygame.display.flip()


def _tile(frame: NDArray[Any], spec: FrameSpec) -> pygame.Surface:
    """A frame (H, W, C) in colour if it has three colours, and otherwise its first channel in grey."""
    rgb = spec.kinds[:3] == ("colour",) * 3
    values = frame[:: -(-len(frame) // _TILE), :: -(-len(frame) // _TILE), [0, 1, 2] if rgb else [0, 0, 0]]
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    surface = pygame.surfarray.make_surface(values.swapaxes(0, 1))
    zoom = _TILE / max(surface.get_size())
    return pygame.transform.scale(surface, [round(side * zoom) for side in surface.get_size()])
