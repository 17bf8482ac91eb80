"""The search for each function's passes: the proposer chooses a try, a slice is compiled, and the best is kept."""

import heapq
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import Passes, split_pipeline
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.plans.plan import Plan
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposal, Proposer, fading_priority
from passopt.search.evaluator import Evaluator
from passopt.search.repair import Repair
from passopt.search.skip_search import SkipSearch, changes_to_try
from passopt.search.vetting import Vetting

_MOST_IN_FLIGHT = 32
_TIMEOUTS_BEFORE_GIVING_UP = 2
_REPAIR_TRIES = 6  # for a function that the checks have set back. They are not charged


def search_functions(
    evaluator: Evaluator,
    plan: Plan,
    proposer: Proposer,
    tries: int,
    seed: int,
    measured: Mapping[bytes, Measurement],
    skip_share: float,
    names: Iterable[str] | None = None,
) -> Plan:
    """Return `plan` with the best passes found for each of `names`, or of all functions.

    `measured` has first tries that were made already. The code generator's passes get `skip_share` of the tries.
    """
    pool = evaluator.builder.pool
    episodes, vetting = _episodes(evaluator, plan, proposer, names)
    for episode in episodes:
        if measurement := measured.get(episode.task.slice.bitcode):
            _record(episode, () if episode.task.optimised else proposer.actions.general, measurement, vetting)
    changes = changes_to_try(evaluator, [episode.task for episode in episodes], int(skip_share * tries))
    _share_tries(episodes, evaluator, vetting, proposer, tries - len(changes), seed)
    for episode in episodes:
        if episode.set_back:
            _rescue(episode, pool, vetting, episode.task.stock)
    (skipping := SkipSearch(evaluator, plan, vetting, episodes)).run(changes)
    plan = _with_lists(plan, (episode for episode in episodes if episode.steps), pool)
    plan = replace(plan, skips=plan.skips | skipping.skips)
    failed = [name for name, best in skipping.best.items() if not best]
    if plan.early.optimised and not plan.early.pipeline:
        return Repair(evaluator.builder, evaluator.checker).put_back(plan, failed)
    return _put_back(evaluator, plan, failed, proposer) if failed else plan


def _episodes(
    evaluator: Evaluator, plan: Plan, proposer: Proposer, names: Iterable[str] | None = None
) -> tuple[list[Episode], Vetting]:
    builder, info = evaluator.builder, evaluator.builder.pool.info
    available, tasks = proposer.actions.available(info.passes, info.runs_modules), builder.tasks(plan, names)
    vetting = Vetting(evaluator.checker, builder, plan)
    vetting.know(tasks)
    return [Episode(task, proposer.actions, available) for task in tasks], vetting


def _proposals(episode: Episode, proposer: Proposer, seed: int) -> Iterator[Proposal]:
    # The compiler's own result is hard to beat, so it is measured first.
    if episode.task.optimised and not episode.steps:
        yield Proposal((), fading_priority(episode))
    yield from proposer.proposals(episode, np.random.default_rng([seed, zlib.crc32(episode.task.name.encode())]))


def _record(
    episode: Episode, passes: Passes, measurement: Measurement | None, vetting: Vetting, action: int | None = None
) -> None:
    """Give an episode one try. Only a try that it would take is checked, which is about one in four."""
    if measurement and episode.would_take(measurement):
        measurement = vetting.vetted(episode.task, measurement)
    episode.record(passes, measurement, action)


def _share_tries(
    episodes: Sequence[Episode], evaluator: Evaluator, vetting: Vetting, proposer: Proposer, tries: int, seed: int
) -> None:
    """Step `episodes` for at most `tries` in all, each where it should save the most bytes for its work.

    Results are taken in the order asked for, and the number in flight depends on the module alone, so the outcome
    is the same for any number of workers.
    """
    pool, budget = evaluator.builder.pool, evaluator.budget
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
            _record(episodes[index], proposal.passes, measurement, vetting, proposal.action)
            ask(index)
            evaluator.report()
    finally:
        for *_, job in in_flight:
            job.cancel()


def _rescue(episode: Episode, pool: EnginePool, vetting: Vetting, first: Passes, tries: int = 1) -> None:
    """Try `first`, the stock passes and the mined lists: `tries` of them, and more until one passes the checks."""
    actions = episode.actions
    starts = (actions[int(index)].passes for index in actions.starts if episode.mask()[index])
    for number, passes in enumerate(list(dict.fromkeys((first, episode.task.stock, *starts)))[:_REPAIR_TRIES]):
        if not episode.current or number < tries:
            with suppress(CompileFailure):
                _record(episode, passes, pool.attempt(episode.task.slice, passes, episode.known), vetting)


def _with_lists(plan: Plan, episodes: Iterable[Episode], pool: EnginePool) -> Plan:
    lists = plan.functions | {episode.task.name: pool.spell(",".join(episode.passes)) for episode in episodes}
    return replace(plan, functions={name: passes for name, passes in lists.items() if passes != plan.default})


def _put_back(evaluator: Evaluator, plan: Plan, names: list[str], proposer: Proposer) -> Plan:
    """Give functions that no list could mend the compiler's own start, and find lists for all that this changes."""
    builder = evaluator.builder
    before = builder.staged(plan).functions
    plan = Repair(builder, evaluator.checker).put_back(plan, names)
    after = builder.staged(plan).functions
    changed = [name for name in after if name not in before or before[name].digest != after[name].digest]
    episodes, vetting = _episodes(evaluator, plan, proposer, changed)
    for episode in episodes:
        tries = _REPAIR_TRIES // 2 if episode.task.name in plan.early.stock else 1
        _rescue(episode, builder.pool, vetting, split_pipeline(plan.passes_of(episode.task.name)), tries)
    (skipping := SkipSearch(evaluator, plan, vetting, episodes)).run(())
    plan = _with_lists(plan, (episode for episode in episodes if skipping.best.get(episode.task.name)), builder.pool)
    return replace(plan, skips=plan.skips | skipping.skips)
