"""Times each stage beside its peer, interleaved in one run, and prints the ratios. It needs the machine alone."""

import argparse
import os
import platform
import warnings
from pathlib import Path

import torch
from stages import autoencoder, collecting, encoding, learning, pixels

from latentpilot.data.system.resources import keep_freed_memory, usable_cores

STAGES = {
    "updates": learning.updates,
    "sbx": learning.against_sbx,
    "latents": learning.on_latents,
    "her": learning.hindsight,
    "encode": encoding.wrappers,
    "collect": collecting.collect,
    "pixels": pixels.steps,
    "images": autoencoder.images,
    "tub": autoencoder.time_to_quality,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"Default: all of {', '.join(STAGES)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=61, help="for tub: stop the peer after this many times ours")
    parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # It speeds the peers up too.
    keep_freed_memory()
    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else platform.machine()
    print(f"{hardware}, {usable_cores()} cores, torch {torch.__version__}; medians of {options.rounds} rounds\n")
    print("| Work | Peer | Peer's ms | Our ms | Ratio | Least to most |\n|---|---|---|---|---|---|")
    for name in options.stages or STAGES:
        for row in STAGES[name](options):
            print(row, flush=True)
