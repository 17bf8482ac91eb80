"""Sharing tries among a module's functions: each goes where it should save the most bytes for its cost."""

import heapq
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from passopt.catalogue import Passes
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposal, Proposer, fading_priority
from passopt.search.budget import Budget
from passopt.search.vetting import Vetting

_MOST_IN_FLIGHT = 32
_TIMEOUTS_BEFORE_GIVING_UP = 2


def _proposals(episode: Episode, proposer: Proposer, seed: int) -> Iterator[Proposal]:
    if episode.task.optimised:  # the compiler's own result is hard to beat, so it is measured first
        yield Proposal((), fading_priority(episode))
    yield from proposer.proposals(episode, np.random.default_rng([seed, zlib.crc32(episode.task.name.encode())]))


def record(
    episode: Episode,
    passes: Passes,
    measurement: Measurement | None,
    vetting: Vetting | None,
    action: int | None = None,
) -> None:
    """Give an episode one try. Only a try that it would take is checked, which is about one in four."""
    if vetting and measurement and episode.would_take(measurement):
        measurement = vetting.vetted(episode.task, measurement)
    episode.record(passes, measurement, action)


def search_functions(
    episodes: Sequence[Episode],
    proposer: Proposer,
    pool: EnginePool,
    budget: Budget,
    tries: int,
    seed: int,
    on_try: Callable[[], None] = lambda: None,
    vetting: Vetting | None = None,
) -> None:
    """Step `episodes` for at most `tries` in all.

    Results are taken in the order asked for, and the number in flight depends on the module alone, so the outcome
    is the same for any number of workers.
    """
    floor = budget.left - tries
    window = min(_MOST_IN_FLIGHT, max(2, len(episodes) // 8))
    sources = [_proposals(episode, proposer, seed) for episode in episodes]
    timeouts = [0] * len(episodes)
    waiting: list[tuple[float, int, Proposal]] = []
    in_flight: deque[tuple[int, Proposal, Future[Measurement]]] = deque()

    def ask(index: int) -> None:
        task = episodes[index].task
        if timeouts[index] < _TIMEOUTS_BEFORE_GIVING_UP and (proposal := next(sources[index], None)):
            worth = proposal.priority * task.instructions / (1 + 0.25 * budget.weight(task.instructions))
            heapq.heappush(waiting, (-worth, index, proposal))

    for index in range(len(episodes)):
        ask(index)
    try:
        while True:
            while waiting and len(in_flight) < window and budget.left > floor:
                _, index, proposal = heapq.heappop(waiting)
                episode = episodes[index]
                if budget.weight(episode.task.instructions) <= budget.work_left - floor:
                    budget.spend_on_function(episode.task.instructions)
                    job = pool.threads.submit(pool.attempt, episode.task.slice, proposal.passes, episode.known)
                    in_flight.append((index, proposal, job))
            if not in_flight:
                return
            index, proposal, job = in_flight.popleft()
            try:
                measurement = job.result()
            except CompileFailure as failure:
                measurement = None
                budget.note(failure)
                timeouts[index] += failure.reason == "timeout"
            record(episodes[index], proposal.passes, measurement, vetting, proposal.action)
            ask(index)
            on_try()
    finally:
        for *_, job in in_flight:
            job.cancel()
