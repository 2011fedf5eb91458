"""Episodes that are stored as named arrays with one row a step, as most formats have them.

What a column means is told by the name that the field gives it, whichever format holds it.
"""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dataset.shard import check_frame_size
from ..errors import LatentpilotError
from ..schema import IMAGE
from ..spec import MIN_SIDE, Layout, infer_spec
from .decoding import TooLarge, decode_image
from .recording import Decode, Entry, Moment, Notes, Picture, Skipped, lost

MAX_COLUMN_BYTES = 512 << 20
_BLOCK_BYTES = 4 << 20
# The axes and types of arrays whose rows may be image files: of any length, or padded to one.
_ENCODED = ((1, "O"), (1, "S"), (2, "B"))
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
# No JPEG or PNG file is shorter.
_SMALLEST_FILE = 67

# A column that its format calls an observation has this prefix, and so no role, whatever its name.
SENSOR = "sensors/"

_ROLES = {
    "action": r"act(ion)?s?",
    "reward": r"(next_)?rew(ard)?s?",
    "terminal": r"(next_|is_)?termina(ls?|ted|tions?)",
    "timeout": r"(next_|is_|timelimit_)?(truncat(ed|ions?)|time_?outs?)",
    "done": r"(next_|is_)?dones?",
    "success": r"(next_|is_)?success",
    "last": r"is_last",
    "first": r"episode_starts?|is_first",
    "episode": r"episode(_id|_index|_idx|_number)?",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{names})" for role, names in _ROLES.items()))
_FLAGS = ("terminal", "timeout", "done", "success", "last", "first")
_CONTROLS = (r"steer(ing)?(_?angle)?|angle", r"throttle|gas", r"brake|reverse")

# NumPy's, h5py's or the like: it has `shape`, `dtype`, perhaps `chunks`, and gives rows or an OSError.
Array = Any
Columns = dict[str, NDArray[Any]]


class Camera(NamedTuple):
    length: int
    pictures: Iterator[Picture]


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf"


def from_arrow(values: Any) -> NDArray[Any]:
    """An Arrow column as (rows, ...). Nulls become NaN, and what is not numbers in equal lists stays objects."""
    values = getattr(values, "storage", values)
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        lengths = np.asarray(values.value_lengths())
        if not len(lengths) or (lengths != lengths[0]).any():
            return np.full(shape[0], None)
        shape.append(int(lengths[0]))
        values = values.flatten()
    # A copy, so that a row which is kept does not keep its whole batch of images alive.
    return values.to_numpy(zero_copy_only=False).reshape(shape).copy()


def frame_layout(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout | None:
    """The layout of an array's rows, if they are frames."""
    try:
        spec = infer_spec(shape[1:], dtype) if is_numeric(dtype) and len(shape) > 2 else None
    except LatentpilotError as error:
        raise LatentpilotError(
            f"{name} has frames of shape {shape[1:]}, whose channels could be first or last. "
            "Save each camera as an array of its own."
        ) from error
    if spec is None:
        return None
    check_frame_size(name, spec.hwc, dtype)
    return spec.layout


def check_column(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Frames are streamed, but other arrays are read whole."""
    if math.prod(shape) * dtype.itemsize > MAX_COLUMN_BYTES:
        raise LatentpilotError(
            f"{name} is {dtype} {shape}, over the limit of {MAX_COLUMN_BYTES >> 20} MiB for what is read at once. "
            "Split it, or leave that array out."
        )


def held(frame: NDArray[Any]) -> Decode:
    return partial(np.asarray, frame, np.uint8 if frame.dtype == bool else frame.dtype.newbyteorder("="))


def _rows(array: Array) -> Iterator[Any]:
    """None for each row that is damaged. A whole chunk is read at once, as it is unpacked whole."""
    length, row_bytes = array.shape[0], max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    chunks = getattr(array, "chunks", None)
    block = max(1, min(chunks[0], MAX_COLUMN_BYTES // row_bytes) if chunks else _BLOCK_BYTES // row_bytes)
    for start in range(0, length, block):
        try:
            yield from array[start : start + block]
        except OSError:
            yield from [None] * min(block, length - start)


def _file(row: Any) -> bytes:
    """The row's bytes, if they are an image file."""
    if isinstance(row, np.ndarray) and row.dtype == np.uint8:
        row = row.tobytes()
    return bytes(row) if isinstance(row, bytes) and len(row) >= _SMALLEST_FILE and row.startswith(_SIGNATURES) else b""


def _encoded_sample(array: Array) -> tuple[int, ...] | None:
    """The shape of the images, if the rows are image files."""
    for file in filter(None, map(_file, _rows(array))):
        try:
            if (frame := decode_image(file)) is not None:
                return frame.shape
        except TooLarge:
            # The import refuses it by name when it gets there.
            return MIN_SIDE, MIN_SIDE
    return None


def _camera(name: str, array: Array, layout: Layout | None) -> Camera:
    """Without a layout, the rows are image files."""
    decodes = (
        lost if row is None else held(row) if layout else partial(decode_image, _file(row)) for row in _rows(array)
    )
    pictures = (Picture(f"{name}[{step}]", decode, layout or "HWC") for step, decode in enumerate(decodes))
    return Camera(array.shape[0], pictures)


def sort_arrays(name: str, arrays: Mapping[str, Array], note: Notes) -> tuple[dict[str, Camera], dict[str, Array]]:
    """The cameras, and the other arrays of numbers. Neither is read yet."""
    cameras, others = {}, {}
    for key, array in without_next(arrays, note).items():
        label, dtype = key.removeprefix(SENSOR), array.dtype
        shape = _encoded_sample(array) if (len(array.shape), dtype.char) in _ENCODED else None
        if not role_of(key) and (layout := frame_layout(f"{name} {label}", array.shape, dtype)):
            cameras[label] = _camera(f"{name} {label}", array, layout)
        elif shape and min(shape[:2]) >= MIN_SIDE:
            cameras[label] = _camera(f"{name} {label}", array, None)
        elif shape:
            note(
                f'"{label}" is too small for a camera, but was saved as images. Its numbers are as close as they kept.'
            )
            frames = (decode_image(_file(row)) for row in _rows(array))
            others[key] = np.array([np.squeeze(np.full(shape, np.nan) if each is None else each) for each in frames])
        elif array.shape and is_numeric(dtype):
            others[key] = array
        else:
            note(f'"{label}" is left out, as it is not numbers with a row for each frame.')
    return cameras, others


def without_next(columns: Mapping[str, Any], note: Notes) -> dict[str, Any]:
    repeats = [key for key in columns if key.startswith("next_") and not role_of(key)]
    for key in repeats:
        note(f'"{key}" is left out, as it repeats the row that follows.')
    return {key: column for key, column in columns.items() if key not in repeats}


def lone(cameras: dict[str, Any]) -> dict[str, Any]:
    """A format that does not name its cameras has one called "image"."""
    return {IMAGE: next(iter(cameras.values()))} if len(cameras) == 1 else cameras


def moments(
    name: str,
    cameras: Mapping[str, Camera],
    arrays: Mapping[str, Array],
    note: Notes,
    episodes: ArrayLike | None = None,
    longest: int = 0,
    advice: str = "Save them as an array (steps, height, width, channels).",
) -> Iterator[Entry]:
    """Pair frames with rows: there is one for each frame, or for each but the last.

    `episodes` is each frame's, or one number for all, where the format has them. `_interpret` explains `longest`.
    `advice` is for a source that has no frames.
    """
    if not (length := max((camera.length for camera in cameras.values()), default=0)):
        yield Skipped(name, f"It holds no images. {advice}")
        return
    read: Columns = {}
    lengths = [(key, camera.length) for key, camera in cameras.items()]
    for key, rows in lengths + [(key, array.shape[0]) for key, array in arrays.items()]:
        if rows in (length, length - 1):
            if key in arrays:
                check_column(f"{name} {key}", arrays[key].shape, arrays[key].dtype)
                read[key] = arrays[key][()]
        elif key in cameras or role_of(key) or (rows and key.startswith(SENSOR)):
            raise LatentpilotError(
                f'{name} has {length:,} frames, but {rows:,} rows of "{key}", so they cannot be paired. Correct it.'
            )
        else:
            note(f'"{key.removeprefix(SENSOR)}" is left out, as it is not numbers with a row for each frame.')
    declared = None if episodes is None else np.broadcast_to(episodes, length)
    columns, numbers = _interpret(read, length, note, declared, longest)
    for step, episode in enumerate(numbers.tolist()):
        pictures = {k: next(c.pictures, None) or Picture(f"{name} {k}[{step}]", lost) for k, c in cameras.items()}
        values: dict[str, ArrayLike] = {key: column[step] for key, column in columns.items() if step < len(column)}
        yield Moment((name, episode), pictures, values)


def plain(key: str) -> str:
    """Gives steering_angle for "Steering Angle (rad)", and next_done for "next.done"."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", key).lower()))


@lru_cache(1024)
def role_of(key: str) -> str | None:
    return match.lastgroup if (match := _ROLE.fullmatch(plain(key))) else None


def _interpret(
    arrays: Columns, length: int, note: Notes, episodes: NDArray[Any] | None, longest: int
) -> tuple[Columns, NDArray[Any]]:
    """The columns under the dataset's names, and each frame's episode. They have `length` rows, or one fewer.

    Without `episodes`, the columns tell where one ends. `longest` is then the most frames that any other file has.
    """
    # Where a role has two columns, LeRobot's "next." one is what followed the action.
    ranked = sorted(arrays, key=lambda key: not key.startswith("next"))
    keys = {role_of(key): key for key in reversed(ranked)}
    flags = {role: _flag(arrays[keys[role]], length) for role in _FLAGS if role in keys}
    parts = _action_parts(list(arrays), keys.get("action"), note)
    used = [*parts, *(key for role, key in keys.items() if role not in (None, "success"))]
    columns = {SENSOR + key.removeprefix(SENSOR): array for key, array in arrays.items() if key not in used}
    if parts:
        columns["action"] = arrays[parts[0]] if len(parts) == 1 else _joined([arrays[key] for key in parts])
    if "reward" in keys:
        reward = arrays[keys["reward"]]
        columns["reward"] = reward.reshape(-1) if reward.size == len(reward) else reward
    if episodes is None:
        episodes = _episode_numbers(flags, arrays[keys["episode"]] if "episode" in keys else None, length)
        longest = np.bincount(episodes).max() if episodes[-1] > episodes[0] else longest
        if "first" in flags or "discount" in arrays:
            _undo_dummy_start(columns, episodes, note)
    if "terminal" in flags:
        columns["terminal"] = flags["terminal"]
    elif "done" in flags and "timeout" in flags:
        columns["terminal"] = flags["done"] & ~flags["timeout"]
    elif "done" in flags:
        columns["terminal"] = _terminations(flags, columns.get("reward"), episodes, longest)
        signs = "success" if "success" in flags else "a sparse reward or a flag that is up before the last row"
        note(
            f'"{keys["done"]}" may mark time-outs too. It is stored as terminal only with {signs}'
            f'{", or in an episode shorter than the longest" if longest else ""}. A "terminated" column overrules this.'
        )
    return columns, episodes


def _action_parts(keys: list[str], whole: str | None, note: Notes) -> list[str]:
    if whole:
        # Mobile ALOHA keeps the wheels' command apart from the arms'.
        parts = [whole, *(key for key in keys if key == "base_action")]
    elif not (parts := [key for key in keys if re.match(r"actions?[_\d](?!time)", plain(key))]):
        parts = [key for names in _CONTROLS for key in keys if re.fullmatch(f"(user_)?({names})", plain(key))]
        # Beside the steering, or with no pedal, an angle is a reading.
        if len(parts) == 1 or any("steer" in plain(key) for key in parts):
            parts = [key for key in parts if plain(key) != "angle"]
    if not parts and keys:
        note('No column is named "action", "action_NAME", "steering" or "throttle", so there are no actions.')
    elif parts and parts != [whole]:
        note(f"The action is ({', '.join(parts)}).")
    return parts


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    rows = min(map(len, parts))
    return np.concatenate([part[:rows].reshape(rows, int(np.prod(part.shape[1:]))) for part in parts], axis=1)


def _flag(column: NDArray[Any], length: int) -> NDArray[Any]:
    flag = np.asarray((np.abs(column, dtype=float) > 0).any(tuple(range(1, column.ndim))))
    # Where the frame after the last action was kept, it is that frame which ends the episode.
    at = max(np.flatnonzero(~flag)[-1:] + 1, default=0)
    return np.concatenate([flag[:at], np.zeros(length - len(flag), bool), flag[at:]])


def _episode_numbers(flags: Columns, numbers: NDArray[Any] | None, length: int) -> NDArray[Any]:
    """One file may hold many episodes, end to end."""
    if numbers is not None and 0 < numbers.size <= length:
        numbers = np.pad(numbers.ravel(), (0, length - numbers.size), "edge")
        return np.cumsum(np.diff(numbers, prepend=numbers[0]) != 0)
    never = np.zeros(length, bool)
    ends = np.logical_or.reduce([flags.get(role, never) for role in ("terminal", "timeout", "done", "last")])
    # A flag that stays up, as success does, ends one episode.
    return np.cumsum(flags.get("first", never) | np.append(False, ends[:-1] & ~ends[1:]))


def _undo_dummy_start(columns: Columns, episodes: NDArray[Any], note: Notes) -> None:
    """Dreamer and DrQ store with each frame the action and the reward that led to it, and zeros with the first."""
    first = np.diff(episodes, prepend=-1) != 0
    last, keys = np.roll(first, -1), [key for key in ("action", "reward") if key in columns]
    if np.ndim(columns.get("action", 0)) < 2 or any(len(columns[key]) != len(first) for key in keys):
        return
    if columns["action"][last].any() and not any(columns[key][first].any() for key in keys):
        note("Episodes start with an action of zeros, as Dreamer's and DrQ's do, so actions and rewards move up a row.")
        for key in keys:
            columns[key] = np.roll(columns[key], -1, 0).astype(np.result_type(columns[key], np.float32))
            columns[key][last] = np.nan


def _terminations(flags: Columns, reward: NDArray[Any] | None, episodes: NDArray[Any], longest: int) -> NDArray[Any]:
    """The `done` flags that cannot be time-outs. A false time-out costs one transition, a false end a wrong value."""
    done = flags["done"]
    terminal = done & flags.get("success", True)
    ends = np.flatnonzero(np.diff(episodes, append=episodes[-1] + 1)) + 1
    for start, end in zip([0, *ends[:-1]], ends, strict=True):
        paid = np.ravel([] if reward is None else reward[start:end])
        sparse = len(set(paid.tolist())) == 2 and paid[0] in (0, -1) and paid[-1] != paid[0]
        ended = flags["success"][end - 1] if "success" in flags else sparse or done[start : end - 1].any()
        terminal[end - 1] = done[end - 1] and (ended or end - start < longest)
    return terminal
