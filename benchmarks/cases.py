"""The example envs: goals, cameras and algorithms. Each case is one `latentpilot run`, scored on fresh episodes."""

import argparse
from pathlib import Path

from commands import FRESH_SEED, evaluate, expert, hold, latentpilot, play

SHORT_AE = ["--set", "run.ae_steps=600"]
# Name: the example env, and the options of `run`.
CASES = {
    "image-goal-ddpg": ("ImageGoal", "--her", "--algo", "ddpg", "--steps", 12_000, *SHORT_AE),
    "image-goal-sac": ("ImageGoal", "--her", "--algo", "sac", "--steps", 12_000, *SHORT_AE),
    "image-goal-dqn": ("ImageGoal", "--her", "--env-arg", "discrete=true", "--steps", 25_000, *SHORT_AE),
    "stacked-goal": ("StackedGoal", "--her", "--algo", "td3", "--steps", 12_000, *SHORT_AE),
    "arm-nested": ("ArmGoal", "--her", "--steps", 16_000, *SHORT_AE),
    "arm-flat": ("ArmGoal", "--her", "--env-arg", "nested=false", "--steps", 16_000, *SHORT_AE),
    "arm-target": ("ArmTarget", "--steps", 20_000, *SHORT_AE),
    **{
        f"{name}-{algo}": (env, "--algo", algo, "--steps", steps, *SHORT_AE)
        for name, env in (("depth", "ReachDepth"), ("two-channel", "ReachTwoChannel"))
        for algo, steps in (("td3", 10_000), ("sac", 10_000), ("a2c", 40_000))
    },
    "reacher": ("ReacherPicture", "--her", "--steps", 180_000),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Default: all of {', '.join(CASES)}")
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()


def described(mean_return, success):
    return f"return {mean_return:.2f}, success {success:.1%}"


for name in args.cases or CASES:
    example, *options = CASES[name]
    env_id = f"latentpilot/{example}-v0"
    arguments = {"discrete": True} if "discrete=true" in options else {}
    chance = play(env_id, args.episodes, arguments=arguments)
    print(f"{name}: random play: {described(*chance)}", flush=True)
    for seed in args.seeds:
        run = latentpilot("run", env_id, *options, "--seed", seed, "--out", args.out / f"{name}-{seed}", "--force")
        result = evaluate(run["agent"], args.episodes)
        line = described(result["mean_return"], result["success_rate"])
        if example in ("ReachDepth", "ReachTwoChannel"):
            best = play(env_id, args.episodes, expert)[0]
            hold(
                f"{name}, share of the way to {best:.2f}", (result["mean_return"] - chance[0]) / (best - chance[0]), 0.8
            )
        else:
            hold(f"{name}, success", result["success_rate"], 0.7 if name == "reacher" else 0.9)
        if example == "ArmTarget":
            blank = evaluate(run["agent"], args.episodes, "--env-arg", "blank=true")
            line += f"; with blank frames {described(blank['mean_return'], blank['success_rate'])}"
        cost = f"{run['env_steps']:,} steps, {run['wall']:.0f} s, {run['cpu']:.0f} s of CPU"
        print(f"{name}, seed {seed}: {line} (episodes from seed {FRESH_SEED}); {cost}", flush=True)
