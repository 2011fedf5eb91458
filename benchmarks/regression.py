"""One seed of each benchmark that has a floor on learning. It needs Linux, and the machine to itself.

Run it again after an interruption: while the code is the same, finished parts are not repeated.
"""

import argparse
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from saved import HERE, folder_for_this_code, saved

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--skip", nargs="+", default=[], help="leave out the parts whose name holds one of these")
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()

KEPT, OUT = folder_for_this_code(args.out), ["--out", args.out]
ONE, CAR = ["--seeds", 1, *OUT], KEPT / "carracing-15-CarRacing-v3-1" / "agent"
CASES = ["reacher", "image-goal-ddpg", "image-goal-sac", "stacked-goal", "arm-nested", "arm-flat", "arm-target"]
CASES += [f"{camera}-{algo}" for camera in ("depth", "two-channel") for algo in ("td3", "sac", "a2c")]
# These follow the clock, so they run alone.
TIMED = {
    "carracing": ["records.py", "carracing-15", *ONE],
    "pendulum": ["records.py", "pendulum", *ONE],
    "tub": ["tub.py", "--seeds", 1],
    "realtime": ["realtime.py", "--episodes", 10, *ONE],
}
# These get one core each. The long ones come first, so that the cores finish together.
SIDE_BY_SIDE = {
    "transfer": ["transfer.py", *OUT],
    "cartpole": ["records.py", "cartpole", *ONE],
    "carracing-light": ["lighting.py", CAR],
    "carracing-imitated": ["recordings.py", "laps", "--agent", CAR, *ONE],
    **{f"units-{algo}": ["units.py", algo] for algo in ("ppo", "sac")},
    "demos": ["recordings.py", "demos", *ONE],
    **{f"probe-{task}": ["probes.py", "--tasks", task, *ONE] for task in ("pong", "reacher", "cup", "cartpole")},
    **{case: ["cases.py", case, *ONE] for case in CASES},
}


def measure(words, cores):
    start, pinned = time.monotonic(), ["taskset", "-c", ",".join(map(str, cores))]
    command = [*pinned, sys.executable, HERE / words[0], *map(str, words[1:])]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout.splitlines(), time.monotonic() - start


def verdicts(name, words, cores):
    """A part's lines about its floors, and the seconds that it took."""
    try:
        lines, seconds = saved(KEPT / f"regression-{name}.json", lambda: measure(words, cores))
    except subprocess.CalledProcessError as error:
        return [f"MISSED {name}: {error.stderr[-500:]}"], 0.0
    found = [line for line in lines if line.startswith(("HOLDS", "MISSED"))] or [f"MISSED {name}: it gave no figure"]
    print("".join(f"{line}\n" for line in found), end="", flush=True)
    return found, seconds


def on_a_free_core(part):
    core = free.get()
    try:
        return verdicts(*part, [core])
    finally:
        free.put(core)


def chosen(parts):
    return [(name, words) for name, words in parts.items() if not any(word in name for word in args.skip)]


cores, free = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
for core in cores:
    free.put(core)
alone = [verdicts(*part, cores) for part in chosen(TIMED)]
with ThreadPoolExecutor(len(cores)) as threads:
    together = list(threads.map(on_a_free_core, chosen(SIDE_BY_SIDE)))
minutes = (sum(seconds for _, seconds in alone) + sum(seconds for _, seconds in together) / len(cores)) / 60
lines = [line for found, _ in alone + together for line in found]
missed = [line for line in lines if line.startswith("MISSED")]
print(f"{len(lines) - len(missed)} of {len(lines)} floors hold, in about {minutes:.0f} minutes.", *missed, sep="\n")
sys.exit(bool(missed))
