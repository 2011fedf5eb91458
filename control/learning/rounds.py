"""Refreshes an agent's encoders on its own frames, when it has come to scenes that they rebuild badly."""

import copy
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ...ae.device import torch_threads
from ...ae.encoder import Encoder
from ...ae.settings import AeSettings
from ...ae.store import save_encoders
from ...ae.training.calibrate import spread_over
from ...ae.training.loader import FrameLoader, Indices
from ...ae.training.refresh import refresh, shortfall
from ...data.dataset.reader import Dataset
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import say
from ...data.system.resources import free_memory
from ..agent.policy_input import PolicyInput
from ..agent.store import encoder_path
from ..config.settings import Settings
from ..sb3.vec_encode import VecEncode
from ..tape import Tape
from .demos import camera_names, watch
from .off_policy import OffPolicy
from .transplant import transplant

_JUDGED = 512
# Frames of the agent, and of the dataset, that a refresh learns from.
_NEW, _KNOWN = 6000, 1500
_LEAST_NEW = 64
# A refresh takes this share of the first encoder's budget, but at most the other of the time that is left.
_SHARE, _SHARE_OF_REST = 0.5, 0.2


class Origin(NamedTuple):
    """How a run came by its encoders. `played` says that it recorded the frames itself."""

    frames: Dataset
    played: bool
    ae: AeSettings
    threads: int


class Rounds:
    """Holds the `encoders` of round `number`. Without an `origin` they never change."""

    def __init__(
        self,
        venv: VecEncode,
        model: BaseAlgorithm,
        encoders: Mapping[str, Encoder],
        number: int,
        origin: Origin | None,
        settings: Settings,
        folder: Path,
    ) -> None:
        self.encoders, self.number, self.seconds = encoders, number, 0.0
        self._venv, self._model, self._origin, self._settings, self._folder = venv, model, origin, settings, folder
        self._judged = 0
        # A goal's reward and an LSTM's memory depend on the latents, and a real env's driver has its own encoder.
        fixed = venv.policy_input.schema.goals or hasattr(model.policy, "lstm_actor") or settings.env.realtime
        if origin and not fixed and number < settings.run.rounds:
            most = model.buffer_size if isinstance(model, OffPolicy) else 4 * _NEW
            venv.tape = Tape(most, min(settings.run.tape_mb << 20, free_memory() // 4))

    def consider(self, budget: Budget) -> None:
        """Begin a new round if the frames since the last call have drifted. No episode may be in progress."""
        tape, inputs, origin = self._venv.tape, self._venv.policy_input, self._origin
        if not (tape and origin) or len(recent := tape.moments(self._judged)) < _LEAST_NEW or stop_requested():
            return
        start, self._judged = time.perf_counter(), tape.count
        with torch_threads(origin.threads):
            # The later half, as the agent has been changing.
            judged = spread_over(recent[len(recent) // 2 :], _JUDGED)
            worse = {key: shortfall(encoder, tape.frames(key, judged)) for key, encoder in inputs.encoders.items()}
            drifted = [inputs.encoders[key] for key in worse if worse[key] > self._settings.run.drift_db]
            if stale := list(dict.fromkeys(drifted)):
                say(f"Refreshing the encoder: the agent's frames are {-max(worse.values()):+.1f} dB from its own.")
                renewed = {old: self._refresh(old, tape, origin, recent, budget, len(stale)) for old in stale}
                if not stop_requested():
                    self._adopt({key: renewed.get(old, old) for key, old in inputs.encoders.items()}, tape, origin)
        self.seconds += time.perf_counter() - start

    def _refresh(
        self, encoder: Encoder, tape: Tape, origin: Origin, recent: Indices, budget: Budget, among: int
    ) -> Encoder:
        inputs, ae = self._venv.policy_input, origin.ae
        seconds = min(_SHARE * 60 * (ae.minutes or math.inf), _SHARE_OF_REST * budget.seconds_left)
        share = Budget(ae.steps and math.ceil(_SHARE * ae.steps), seconds / among)
        keys = [key for key, own in inputs.encoders.items() if own is encoder]
        # Half from the latest stretch, and half from all that is on the tape.
        moments = np.union1d(*(spread_over(some, _NEW // 2 // len(keys)) for some in (recent, tape.moments())))
        rows = spread_over(np.arange(len(origin.frames)), min(_KNOWN // len(keys), len(moments)))
        names = camera_names(origin.frames, inputs.schema)
        known = torch.cat(
            [FrameLoader(origin.frames, names[key], encoder.prepare, 0).shrunk(rows).cpu() for key in keys]
        )
        new = torch.cat([tape.frames(key, moments) for key in keys])
        return refresh(encoder, known, new, ae, share, (self._model.seed or 0) + self.number)

    def _adopt(self, encoders: Mapping[str, Encoder], tape: Tape, origin: Origin) -> None:
        venv, old = self._venv, self._venv.policy_input
        new = PolicyInput(old.schema, encoders, venv.action_space, old.history)
        pairs = [tape.redo(new)]
        if origin.played and isinstance(self._model, OffPolicy) and origin.frames.actions and origin.frames.recipe:
            recorded = origin.frames.actions, origin.frames.recipe.repeat
            pairs.append((watch(origin.frames, old, *recorded).inputs, watch(origin.frames, new, *recorded).inputs))
        transplant(self._model, *map(np.concatenate, zip(*pairs, strict=True)))
        kept = {key: each.cpu() for key, each in copy.deepcopy(dict(encoders)).items()}
        save_encoders(encoder_path(self._folder, self.number + 1), kept)
        venv.policy_input, self.encoders, self.number = new, kept, self.number + 1
        if self.number >= self._settings.run.rounds:
            venv.tape = None
        say(f"Round {self.number} begins, on the refreshed encoder.")
