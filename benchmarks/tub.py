"""PSNR on a real DonkeyCar tub after 30 s, and how far its latents move under light that training never uses."""

import argparse
import json
import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from commands import hold, latentpilot

from latentpilot.ae import load_encoder
from latentpilot.ae.inspection.lighting import LIGHTS
from latentpilot.data import Dataset

CROP, SPLIT = 40, 800

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
args = parser.parse_args()
archive = args.data / "donkey-tub.tar.gz"
if not archive.is_file():
    raise SystemExit(f"Skipped: {archive} is absent. Name its folder with --data.")


def report(name, result, frames):
    encoder = load_encoder(result["encoder"])
    latents = encoder.encode(frames)
    psnr = 10 * np.log10(255**2 / np.mean((encoder.decode(latents) - frames[:, CROP:].astype(float)) ** 2))
    moves = {}
    for light, change in LIGHTS.items():
        moved = encoder.encode((change(frames / 255) * 255).round().astype(np.uint8)) - latents
        moves[light] = np.sqrt(np.mean((moved / latents.std(0)) ** 2))
    listed = ", ".join(f"{light} {move:.2f}" for light, move in moves.items())
    print(f"{name}: {psnr:.2f} dB, {result['steps']} steps, {result['wall']:.1f} s; moves {listed}", flush=True)
    return psnr, moves


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    latentpilot("import", archive, "--out", folder / "whole")
    test = Dataset(folder / "whole").frames(slice(SPLIT, None))
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    # The test frames are marked as deleted, as a driver would do, so that training never sees them.
    manifest = folder / "tub" / "manifest.json"
    *head, last = manifest.read_text().splitlines()
    manifest.write_text(
        "\n".join([*head, json.dumps(json.loads(last) | {"deleted_indexes": list(range(SPLIT, 1000))})])
    )
    assert latentpilot("import", folder / "tub", "--out", folder / "train")["frames"] == SPLIT

    train = [
        "train-ae",
        folder / "train",
        "--out",
        folder / "encoder.safetensors",
        "--crop",
        f"{CROP},0,0,0",
        "--force",
    ]
    for seed in args.seeds:
        result = latentpilot(*train, "--minutes", 0.5, "--seed", seed)
        psnr, moves = report(f"seed {seed}", result, test)
        hold("tub, PSNR", psnr, 20.4)
    plain = latentpilot(*train, "--steps", result["steps"], "--seed", seed, "--set", "ae.corruption=0")
    plain_moves = report(f"seed {seed}, no corruptions", plain, test)[1]
    hold("tub, times steadier under light", min(plain_moves[light] / moves[light] for light in LIGHTS), 2)
