"""What a source's columns mean, by the names that the field gives them, whichever format holds them."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .recording import Notes

Columns = dict[str, NDArray[Any]]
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


def plain(key: str) -> str:
    """Gives steering_angle for "Steering Angle (rad)", and next_done for "next.done"."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", key).lower()))


@lru_cache(1024)
def role_of(key: str) -> str | None:
    return match.lastgroup if (match := _ROLE.fullmatch(plain(key))) else None


def interpret(
    arrays: Mapping[str, NDArray[Any]], length: int, note: Notes, episodes: NDArray[Any] | None, longest: int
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
        episodes = _split(flags, arrays[keys["episode"]] if "episode" in keys else None, length)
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
    elif not (parts := [key for key in keys if re.match(r"actions?[_\d]", plain(key))]):
        parts = [key for names in _CONTROLS for key in keys if re.fullmatch(f"(user_)?({names})", plain(key))]
        # With no pedal beside it, an angle is a reading.
        parts = [] if list(map(plain, parts)) == ["angle"] else parts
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


def _split(flags: Columns, numbers: NDArray[Any] | None, length: int) -> NDArray[Any]:
    """One file may hold many episodes, end to end."""
    if numbers is not None and numbers.size == length:
        return np.cumsum(np.diff(numbers.ravel(), prepend=numbers.flat[0]) != 0)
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
