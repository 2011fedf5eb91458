"""Plays whole episodes of the plain env with an agent."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...data.envs.player import Episode, Reply
from ...data.envs.pool import EnvPool
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import Progress, figure
from .agent import Pilot

# Called before each decision's step and at each episode's end, with (episode number, worker, reply, pilot).
Watcher = Callable[[int, int, Reply, Pilot], None]


class Playable(Protocol):
    """An agent, or a baseline that stands in for one."""

    def pilots(self, pool: EnvPool) -> Sequence[Any]: ...


def play(
    pool: EnvPool,
    agent: Playable,
    seeds: Sequence[int],
    budget: Budget,
    progress: Progress | None = None,
    watchers: Sequence[Watcher] = (),
    overtime: float = 0.0,
) -> list[Episode]:
    """One episode per seed, in order. If the budget runs out, only the unbroken run of first ones is returned.

    The first episode may take `overtime` seconds more.
    Each decision is made alone, as in `Agent.act`, so the number of workers does not change it.
    """
    pilots = agent.pilots(pool)
    upcoming = iter(enumerate(seeds))
    playing: dict[int, int] = {}
    finished: dict[int, Episode] = {}

    def start_next(worker: int) -> None:
        playing.pop(worker, None)
        # A reset may move a real env, so none follows Ctrl-C.
        if not stop_requested() and (entry := next(upcoming, None)):
            playing[worker] = entry[0]
            pilots[worker].reset()
            pool.reset(worker, entry[1], training=False)

    for worker in range(len(pool)):
        start_next(worker)
    while playing and not stop_requested() and budget.seconds_left + (0 if 0 in finished else overtime) > 0:
        for worker in pool.ready(playing):
            reply = pool.receive(worker)
            choice = None if reply.outcome.episode else pilots[worker].act(reply.view.observation)
            for watcher in watchers:
                watcher(playing[worker], worker, reply, pilots[worker])
            if reply.outcome.episode:
                finished[playing[worker]] = reply.outcome.episode
                start_next(worker)
                if progress:
                    mean = sum(episode.total_reward for episode in finished.values()) / len(finished)
                    progress.update(len(finished) / len(seeds), f"{len(finished)} episodes, return {figure(mean)}")
            else:
                assert choice is not None
                pool.step(worker, choice)
    pool.rest()
    # Taking every finished episode would favour the short ones.
    unbroken = next((number for number in range(len(seeds)) if number not in finished), len(seeds))
    return [finished[number] for number in range(unbroken)]
