"""Refreshes an agent's encoders on its own frames, when it has come to scenes that they rebuild badly."""

import copy
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ae.device import torch_threads
from ...ae.encoder import Encoder
from ...ae.settings import AeSettings
from ...ae.store import save_encoders
from ...ae.training.calibrate import spread_over
from ...ae.training.loader import FrameLoader
from ...ae.training.refresh import refresh, shortfall
from ...data.dataset.reader import Dataset
from ...data.schema import DESIRED
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import say
from ..agent.store import encoder_path
from ..config.settings import RunSettings
from ..learners.sb3_learner import Sb3Learner
from ..replay.frames import FrameBuffer
from ..replay.recordings import camera_names
from ..replay.replay import Replay, Rows

_JUDGED = 512
# Frames of the agent, and of the dataset, that a refresh learns from.
NEW_FRAMES, _KNOWN = 6000, 1500
_LEAST_NEW = 64
_DISTILLED = 20_000
# A refresh takes this share of the first encoder's budget, but at most the other of the time that is left.
_SHARE, _SHARE_OF_REST = 0.5, 0.2


class Origin(NamedTuple):
    """How a run came by its encoders. `played` says that it recorded the frames itself."""

    frames: Dataset
    played: bool
    ae: AeSettings
    threads: int


class Refresher:
    """Holds the `encoders` of this `round`. Without an `origin` they never change, and the replay keeps no frames."""

    def __init__(
        self,
        replay: Replay,
        learner: Sb3Learner,
        encoders: Mapping[str, Encoder],
        round: int,
        origin: Origin | None,
        settings: RunSettings,
        folder: Path,
        seed: int,
    ) -> None:
        self.encoders, self.round, self.seconds = encoders, round, 0.0
        self._replay, self._learner, self._origin = replay, learner, origin
        self._settings, self._folder, self._seed = settings, folder, seed
        # The latest stage that has been considered, and the first row that came after that.
        self._stage, self._judged = 1, None
        if origin and round < settings.rounds:
            replay.frames = FrameBuffer(folder, settings.frames_mb << 20)

    @property
    def path(self) -> Path:
        return encoder_path(self._folder, self.round)

    def consider(self, stage: int, budget: Budget) -> bool:
        """Once in each stage but the first, begin a new round if the latest frames have drifted, and say if so."""
        replay, start = self._replay, time.perf_counter()
        # A recording is not the agent's own.
        self._judged = replay.count if self._judged is None else self._judged
        recent = replay.rows_with_frames(self._judged)
        if stage <= self._stage or not self._origin or len(recent) < _LEAST_NEW:
            self._stage = stage
            return False
        with torch_threads(self._origin.threads):
            renewed = self._renew(recent, self._origin, budget)
            if adopted := bool(renewed) and not stop_requested():
                self._adopt(renewed, self._origin.threads)
        if not stop_requested():
            self._stage, self._judged = stage, replay.count
        self.seconds += time.perf_counter() - start
        return adopted

    def _renew(self, recent: Rows, origin: Origin, budget: Budget) -> dict[Encoder, Encoder]:
        """A better encoder for each that has drifted, where one can be had."""
        replay, limit, ae = self._replay, self._settings.drift_db, origin.ae
        assert replay.frames and replay.policy_input
        replay.frames.flush()
        # A goal's picture stays the same for a whole episode.
        cameras = {key: each for key, each in replay.policy_input.encoders.items() if key != DESIRED}
        # The later half, as the agent has been changing.
        judged = replay.frames.read(spread_over(recent[len(recent) // 2 :], _JUDGED))
        worse = {key: shortfall(encoder, judged[key]) for key, encoder in cameras.items()}
        stale = list(dict.fromkeys(cameras[key] for key in worse if limit == "always" or worse[key] > limit))
        if stale:
            most = max(worse.values())
            why = f", which rebuilds the agent's recent frames {most:.1f} dB worse than its training frames"
            say(f"Refreshing the encoder{why if most > 0.1 else ''}.")
        renewed, names = {}, camera_names(origin.frames, replay.policy_input.schema)
        seconds = min(_SHARE * 60 * (ae.minutes or math.inf), _SHARE_OF_REST * budget.seconds_left)
        for old in stale:
            keys = [key for key, each in cameras.items() if each is old]
            # Half from the latest stage, and half from all that the replay holds.
            halves = (spread_over(rows, NEW_FRAMES // 2 // len(keys)) for rows in (recent, replay.rows_with_frames()))
            frames = replay.frames.read(rows := np.union1d(*halves))
            rows = spread_over(np.arange(len(origin.frames)), min(_KNOWN // len(keys), len(rows)))
            loaders = (FrameLoader(origin.frames, names[key], old.prepare, 0) for key in keys)
            known = torch.cat([loader.shrunk(rows).cpu() for loader in loaders])
            own = torch.cat([frames[key] for key in keys])
            share = Budget(ae.steps and math.ceil(_SHARE * ae.steps), seconds / len(stale))
            new, gain = refresh(old, known, own, ae, share, self._seed + self.round)
            if gain > 0:
                renewed[old] = new
            elif not stop_requested():
                say(f"The encoder stays as it was: the refreshed one is {-gain:.1f} dB worse on held-out frames.")
        return renewed

    def _adopt(self, renewed: Mapping[Encoder, Encoder], threads: int) -> None:
        inputs = self._replay.policy_input
        assert inputs
        encoders = {key: renewed.get(old, old) for key, old in inputs.encoders.items()}
        kept = {key: each.cpu() for key, each in copy.deepcopy(encoders).items()}
        save_encoders(encoder_path(self._folder, self.round + 1), kept)
        before, after = self._replay.reencode(inputs.with_encoders(encoders), _DISTILLED, threads)
        self.encoders, self.round = kept, self.round + 1
        self._learner.distil(before, after)
        if self.round >= self._settings.rounds:
            self._replay.frames = None
        say(f"Round {self.round} begins, on the refreshed encoder.")

    def state_dict(self) -> dict[str, Any]:
        frames = self._replay.frames
        return {"stage": self._stage, "judged": self._judged, "frames": frames and frames.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stage, self._judged = state["stage"], state["judged"]
        if frames := self._replay.frames:
            frames.count = self._replay.count
            if state["frames"]:
                frames.load_state_dict(state["frames"])
