"""A CarRacing agent's return under light that training never uses, on the same tracks as under its own."""

import argparse

import gymnasium as gym
import numpy as np
from commands import evaluate, hold, score

from latentpilot.ae.inspection.lighting import LIGHTS


def relit(light):
    env = gym.make("CarRacing-v3", disable_env_checker=True)
    blank = np.zeros(env.observation_space.shape, np.uint8)

    def change(frame):
        # Frames of repeated steps are left undrawn, and handing them back as they are keeps it so.
        return frame if np.array_equal(frame, blank) else (LIGHTS[light](frame / 255) * 255).round().astype(np.uint8)

    return gym.wrappers.TransformObservation(env, change, env.observation_space)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent")
    parser.add_argument("--episodes", type=int, default=12)
    args = parser.parse_args()
    usual = evaluate(args.agent, args.episodes)
    print(f"usual light: {score(usual)}", flush=True)
    for name in LIGHTS:
        result = evaluate(args.agent, args.episodes, "--env", f"{__file__}:relit", "--env-arg", f"light={name}")
        print(f"{name}: {score(result)}")
        hold(f"CarRacing under {name}, share of the return", result["mean_return"] / usual["mean_return"], 0.85)
