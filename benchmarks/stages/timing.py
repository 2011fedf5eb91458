"""Interleaved timing, with each side at its best number of threads."""

import time

import numpy as np
import torch

from latentpilot.ae.device import torch_threads
from latentpilot.data.system.resources import usable_cores


def seconds(work):
    """`work` may return its own measure."""
    start = time.perf_counter()
    own = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return own if isinstance(own, float) else time.perf_counter() - start


def row(work, peer, theirs, ours):
    """From each round's seconds per unit of work."""
    ratios = np.divide(theirs, ours)
    times = " | ".join(f"{1000 * np.median(side):.3g}" for side in (theirs, ours))
    return f"| {work} | {peer} | {times} | {np.median(ratios):.2f}× | {ratios.min():.2f} to {ratios.max():.2f} |"


def race(work, peer, theirs, ours, units, rounds, threads=None):
    """Call both sides in turn, once to warm up and then `rounds` times. `units` is the work of a call, or of each."""
    choices = threads or sorted({1, usable_cores()})
    times = np.zeros((rounds + 1, len(choices), 2))
    for number in range(rounds + 1):
        for choice, count in enumerate(choices):
            with torch_threads(count):
                times[number, choice] = seconds(theirs), seconds(ours)
    times = times[1:] / units
    best = np.median(times, 0).argmin(0)
    return row(work, peer, times[:, best[0], 0], times[:, best[1], 1])
