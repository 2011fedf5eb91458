"""A DonkeyCar part that drives with an exported agent, and cuts the throttle while the camera's view is unfamiliar.

It needs only NumPy and onnxruntime, and nothing of latentpilot: copy this file to the car.
"""

import logging
import os
import time
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

_log = logging.getLogger(__name__)


class LatentPilot:
    """Takes cam/image_array, and gives pilot/angle, pilot/throttle and pilot/drift.

    The throttle is 0 from the first frame whose drift is above `drift_limit` until `recovery` frames in a row are not.
    With `drift_limit=None` it is never cut. After `pause` seconds without a call, as when the driver had the wheel,
    the agent's memory starts afresh.
    """

    def __init__(
        self, path: str | os.PathLike[str], drift_limit: float | None = 1.0, recovery: int = 10, pause: float = 0.5
    ) -> None:
        options = onnxruntime.SessionOptions()
        # The camera and the web server need the other cores.
        options.intra_op_num_threads = 1
        self._session: Any = onnxruntime.InferenceSession(
            os.path.expanduser(path), options, providers=["CPUExecutionProvider"]
        )
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 2 or (outputs[0].name, outputs[0].shape) != ("action", [2]):
            raise ValueError(f"{path} is not an exported agent that sees one camera and gives steering and throttle.")
        if drift_limit is not None and outputs[-1].name != "drift":
            raise ValueError(f"{path} has no drift score. Train its encoder again, or drive with drift_limit=None.")
        self._camera, self._state = inputs
        self._limit, self._recovery, self._pause = drift_limit, max(1, recovery), pause
        self._called, self._waiting = -np.inf, 0

    def run(self, image: NDArray[np.uint8] | None) -> tuple[float, float, float]:
        # A threaded camera gives None until its first frame.
        if image is None:
            return 0.0, 0.0, 0.0
        if list(image.shape) != self._camera.shape:
            raise ValueError(
                f"The agent takes frames of shape {tuple(self._camera.shape)}, but the camera gives {image.shape}. "
                "Set IMAGE_H, IMAGE_W and IMAGE_DEPTH as they were for the tub."
            )
        if time.monotonic() - self._called > self._pause:
            self._memory = np.zeros(self._state.shape, np.float32)
        feed = {self._camera.name: np.ascontiguousarray(image), self._state.name: self._memory}
        (angle, throttle), self._memory, *scores = self._session.run(None, feed)
        drift, self._called = float(scores[0]) if scores else 0.0, time.monotonic()
        if self._limit is not None and not drift <= self._limit:
            if not self._waiting:
                _log.warning("Drift %.2f is above %.2f: the throttle is cut.", drift, self._limit)
            self._waiting = self._recovery
        else:
            self._waiting = max(0, self._waiting - 1)
        return float(angle), 0.0 if self._waiting else float(throttle), drift
