"""The table of scores from pixels. A row with minutes needs the machine to itself.

Run it again after any interruption: while the code is the same, it resumes, and skips what is finished.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from commands import evaluate, hold, latentpilot, play
from saved import folder_for_this_code, saved

from latentpilot.data.system.resources import usable_cores

CONTROL = "finger-spin", "cartpole-swingup", "reacher-easy", "cheetah-run", "walker-walk", "ball_in_cup-catch"
PLAIN = "--set", "preset=false"
# Each row's envs, the options of `run`, its training seeds, and the episodes that score an agent and random play.
ROWS = {
    "carracing-15": (["CarRacing-v3"], ["--minutes", 15], [1, 2, 3], 100, 3),
    "carracing-60": (["CarRacing-v3"], ["--minutes", 60], [1], 100, 3),
    "control": ([f"dm_control/{task}-v0" for task in CONTROL], ["--steps", 100_000], [3, 4], 20, 10),
    "pong": (["PongNoFrameskip-v4"], ["--minutes", 20], [1], 30, 3),
    "defaults": (
        ["LunarLander-v3", "Acrobot-v1", "MountainCarContinuous-v0", "InvertedPendulum-v5"],
        ["--minutes", 10, *PLAIN],
        [1],
        100,
        100,
    ),
    "unseen": (["MountainCar-v0", "ALE/Boxing-v5"], ["--minutes", 5, *PLAIN], [1], 20, 10),
    "pendulum": (["Pendulum-v1"], ["--minutes", 3], [1], 100, 100),
    "cartpole": (["CartPole-v1"], ["--algo", "ppo", "--steps", 60_000], [1], 100, 100),
    "rooms": (["latentpilot/Rooms-v0"], ["--steps", 20_000], [1], 100, 100),
    "rooms-once": (["latentpilot/Rooms-v0"], ["--steps", 20_000, "--set", "run.rounds=1"], [1], 100, 100),
}
# The least that a row's mean may be.
FLOORS = {"carracing-15": 860, "carracing-60": 890, "control": 480, "pong": 16, "pendulum": -250, "cartpole": 195}


def folder_of(out, row, env, seed):
    return out / f"{row}-{env.rpartition('/')[2]}-{seed}"


def measure(folder, row, env, seed):
    _, options, _, episodes, random_episodes = ROWS[row]
    words = "run", env, *options, "--seed", seed, "--out", folder, "--resume"
    # Kept apart, as resuming a finished run would add its closing evaluation to the time once more.
    trained = saved(Path(f"{folder}.run.json"), lambda: latentpilot(*words) | {"cores": usable_cores()})
    return trained | saved(
        Path(f"{folder}.json"), lambda: {"scored": evaluate(folder, episodes), "random": play(env, random_episodes)[0]}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", help="default: those of the table")
    parser.add_argument("--only", default="", help="the envs whose id holds this")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    out = folder_for_this_code(args.out)

    print("| Env | Seed | Cores | Minutes | Env steps | Rounds | Return | Random play |")
    for row in args.rows:
        scores = defaultdict(list)
        for env in (env for env in ROWS[row][0] if args.only in env):
            for seed in args.seeds or ROWS[row][2]:
                result = measure(folder_of(out, row, env, seed), row, env, seed)
                mean, spread = result["scored"]["mean_return"], result["scored"]["std_return"]
                minutes = max(result["seconds"], result["wall"]) / 60
                cost = f"{result['cores']} | {minutes:.1f} | {result['env_steps']:,} | {result['rounds']}"
                print(f"| {env} | {seed} | {cost} | {mean:.1f} ± {spread:.1f} | {result['random']:.1f} |", flush=True)
                scores[env].append(mean)
        if row in FLOORS and not args.only:
            hold(f"{row}, mean return", fmean(map(fmean, scores.values())), FLOORS[row])
