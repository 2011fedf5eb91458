"""Opens the replay in an agent's checkpoint, and holds its rows against their frames."""

import numpy as np
import torch

from latentpilot.ae import load_encoders
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.control.agent.policy_input import PolicyInput
from latentpilot.control.agent.store import encoder_path, read_header
from latentpilot.control.config.resolve import stored_settings
from latentpilot.control.replay.frames import FrameBuffer
from latentpilot.control.replay.replay import Replay
from latentpilot.control.training.checks import capacity


def saved_replay(folder):
    saved, header = load_snapshot(folder / "checkpoint.safetensors"), read_header(folder)
    interface, settings = header.interface, stored_settings(header.settings)
    encoders = load_encoders(encoder_path(folder, saved["round"]))
    inputs = PolicyInput(interface.schema, encoders, interface.actions.space, interface.history)
    replay = Replay(
        capacity(settings, saved["identity"]["algorithm"]), settings.workers, interface.actions.axes, inputs
    )
    replay.load_state_dict(saved["replay"] | {"info_ends": np.zeros(1, int)})
    if saved["refresh"]["frames"]:
        replay.frames = FrameBuffer(folder, 1 << 40, replay.count)
        replay.frames.load_state_dict(saved["refresh"]["frames"])
    return replay


def assert_rows_match_frames(folder):
    """Every row that can be sampled is worked out again from its frames, in plain torch."""
    replay = saved_replay(folder)
    inputs, rows = replay.policy_input, replay.rows_with_frames()
    frames, slots = replay.frames.read(rows), rows % len(replay.inputs)
    seen = {key: encoder.embed(encoder.prepare.scale(frames[key])) for key, encoder in inputs.encoders.items()}
    seen |= {key: numbers(frames[key]) for key, numbers in inputs.numbers.items()}
    place = np.full(len(replay.inputs), -1)
    place[slots] = np.arange(len(rows))
    chain = [np.union1d(replay.reached(), replay.previous[replay.reached()])]
    for _ in range(inputs.history - 1):
        chain.append(replay.previous[chain[-1]])
    chain = np.array(chain).T
    # Frames that went after the latest refresh leave rows that are still right, but cannot be checked.
    framed = (place[chain] >= 0).all(1)
    assert framed.mean() > 0.4 and (framed.all() or replay.frames.first > max(0, replay.count - len(replay.inputs)))
    now, earlier = chain[framed, 0], inputs.latent(seen)[place[chain[framed, 1:]]]
    steps = torch.from_numpy(replay.actions[now]), earlier, torch.from_numpy(replay.previous[now] == now)
    expected = inputs.combine({key: part[place[now]] for key, part in seen.items()}, *steps)[0]
    np.testing.assert_allclose(replay.inputs[now], expected, atol=2e-3)
    return replay
