"""The search for each function's passes and switches. All functions share the tries, which go where they save most."""

import heapq
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import Passes
from passopt.engines.interface import Look, Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.levers.codegen_options import toggled
from passopt.levers.frame_pointers import may_keep_one
from passopt.levers.skipped_passes import SKIPPABLE, skips_of
from passopt.plans.plan import Plan
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposal, Proposer, fading_priority
from passopt.policy.variants import FRAME_POINTER, Variant
from passopt.search.evaluator import Evaluator
from passopt.search.function_tries import LIST_WORTH, FunctionTries
from passopt.search.repair import Repair
from passopt.search.vetting import Vetting

Result = TypeVar("Result")

_MOST_IN_FLIGHT = 32
_TIMEOUTS_BEFORE_GIVING_UP = 2
_REPAIR_TRIES = 6  # for a function that the checks have set back. They are not charged
_FIRST_TRY_WORTH = 0.05  # bytes for each instruction: it also shows whether the checks will pass the function
_TYPICAL_SAVING = 0.02  # of a function's size, by a try that saves any
_SPARE_LOOKS = 1  # for each try, since some lists give IR that was seen before


def open_searches(
    evaluator: Evaluator,
    plan: Plan,
    proposer: Proposer,
    seed: int,
    names: Iterable[str] | None = None,
    without: str = "",
) -> list[FunctionTries]:
    """Return a search for each of `names`, or of all functions, that `plan` leaves open."""
    builder, info = evaluator.builder, evaluator.builder.pool.info
    available, tasks = proposer.actions.available(info.passes, info.runs_modules), builder.tasks(plan, names)
    vetting = Vetting(evaluator.checker, builder, plan)
    vetting.know(tasks)
    skips = tuple(SKIPPABLE) if builder.can_skip and without != "skip" else ()
    framed = set(may_keep_one(builder, builder.staged(plan).graph) if without != "frame" else ())
    searches = []
    for task in tasks:
        episode = Episode(task, proposer.actions, available)
        proposals = proposer.proposals(episode, np.random.default_rng([seed, zlib.crc32(task.name.encode())]))
        allowed = (*skips, FRAME_POINTER) if task.name in framed else skips
        searches.append(FunctionTries(episode, proposals, plan, allowed, builder.pool, vetting))
    return searches


def search_functions(
    evaluator: Evaluator,
    plan: Plan,
    proposer: Proposer,
    tries: int,
    seed: int,
    measured: Mapping[bytes, Measurement],
    names: Iterable[str] | None = None,
    without: str = "",
) -> Plan:
    """Return `plan` with the best passes and switches found for each of `names`, or of all functions.

    `measured` has first tries that were made already.
    """
    searches = open_searches(evaluator, plan, proposer, seed, names, without)
    for each in searches:
        if measurement := measured.get(each.task.slice.bitcode):
            each.assume(() if each.task.optimised else proposer.actions.general, measurement)
    _Sharing(searches, evaluator, proposer, tries, seed).run()
    for each in searches:
        if each.episode.set_back:
            _rescue(each, each.task.stock, evaluator)
    plan = _with_results(plan, (each for each in searches if each.episode.steps), evaluator.builder.pool)
    failed = [each.task.name for each in searches if each.episode.steps and not each.episode.current]
    for failure in (failure for each in searches for failure in each.failures):
        evaluator.budget.note(failure)
    if plan.early.optimised and not plan.early.pipeline:
        return Repair(evaluator.builder, evaluator.checker).put_back(plan, failed)
    return _put_back(evaluator, plan, failed, proposer) if failed else plan


class _Sharing:
    """Spends at most `tries` on `searches`. Each waits in one queue with its best next try, or to look at more lists.

    Results are taken in the order asked for, and the number in flight depends on the module alone, so the outcome
    is the same for any number of workers.
    """

    def __init__(
        self, searches: Sequence[FunctionTries], evaluator: Evaluator, proposer: Proposer, tries: int, seed: int
    ) -> None:
        self._searches, self._evaluator, self._proposer = searches, evaluator, proposer
        self._budget, self._floor = evaluator.budget, evaluator.budget.left - tries
        self._looks_left = float((proposer.looks + _SPARE_LOOKS) * tries)  # in the work of an average function
        self._looks_left += len(searches)
        self._rng = np.random.default_rng([seed, 1])
        self._queue: list[tuple[float, int, Variant | None]] = []
        self._in_flight: deque[tuple[Callable[[], None], Callable[[], bool]]] = deque()  # to finish, and to cancel

    def run(self) -> None:
        window = min(_MOST_IN_FLIGHT, max(2, len(self._searches) // 8))
        for index in range(len(self._searches)):
            self._enqueue(index, may_look=True)
        try:
            while True:
                while self._queue and len(self._in_flight) < window and self._budget.left > self._floor:
                    self._start(*heapq.heappop(self._queue)[1:])
                if not self._in_flight:
                    return
                finish, _ = self._in_flight.popleft()
                finish()
                self._evaluator.report()
        finally:
            for _, cancel in self._in_flight:
                cancel()

    def _submit(self, work: Callable[[], Result], then: Callable[[Result], None]) -> None:
        job = self._evaluator.builder.pool.threads.submit(work)
        self._in_flight.append((lambda: then(job.result()), job.cancel))

    def _best(self, search: FunctionTries) -> tuple[float, Variant | None]:
        """Return the function's most promising try, and the bytes that it should save."""
        if not (variants := search.variants()):
            return 0.0, None
        if not search.episode.steps:  # the plan's own list did as well here as any that an advisor chose unmeasured
            return _FIRST_TRY_WORTH * search.task.instructions, variants[0]
        savings = self._proposer.advise(search.question(variants), self._rng).if_tried
        search.keep_waiting(savings.tolist())
        return float(savings.max()), variants[int(savings.argmax())]

    def _enqueue(self, index: int, may_look: bool) -> None:
        search = self._searches[index]
        if sum(failure.reason == "timeout" for failure in search.failures) >= _TIMEOUTS_BEFORE_GIVING_UP:
            return
        worth, variant = self._best(search)
        if may_look and self._looks_left > 0 and not (self._proposer.looks == 1 and search.waiting):
            unseen = LIST_WORTH * fading_priority(search.episode) if search.reference else _FIRST_TRY_WORTH
            if unseen * search.task.instructions > worth:
                worth, variant = unseen * search.task.instructions, None
        elif not variant:
            return
        if search.episode.current:  # what a try saves falls off about exponentially
            worth *= math.exp(-search.margin / (_TYPICAL_SAVING * search.episode.current.size + 1))
        cost = 1 + 0.25 * self._budget.weight(search.task.instructions)
        heapq.heappush(self._queue, (-worth / cost, index, variant))

    def _start(self, index: int, variant: Variant | None) -> None:
        search = self._searches[index]
        if (weight := self._budget.weight(search.task.instructions)) > self._budget.work_left - self._floor:
            return
        if variant:
            self._budget.spend_on_function(search.task.instructions)
            self._submit(partial(search.measure, variant), partial(self._measured, index, variant))
            return
        if self._looks_left > 0 and (proposals := self._next_lists(search)):
            self._looks_left -= max(weight, 0.5) * len(proposals)
            self._submit(partial(search.look, proposals), partial(self._seen, index, proposals))
        else:
            self._enqueue(index, may_look=False)

    def _next_lists(self, search: FunctionTries) -> list[Proposal]:
        count = self._proposer.looks
        return (count > 1 and not search.episode.current and search.own_list()) or search.next_lists(count)

    def _measured(self, index: int, variant: Variant, found: Measurement | CompileFailure) -> None:
        self._searches[index].record(variant, found)
        self._enqueue(index, may_look=True)

    def _seen(self, index: int, proposals: Sequence[Proposal], looks: Sequence[Look | CompileFailure]) -> None:
        (search := self._searches[index]).saw(proposals, looks)
        self._enqueue(index, may_look=not search.waiting)


def _rescue(search: FunctionTries, first: Passes, evaluator: Evaluator, tries: int = 1) -> None:
    """Try `first`, the stock passes and the mined lists: `tries` of them, and more until one passes the checks.

    A function that is still behind then tries the compiler's own code generator.
    """
    episode, actions = search.episode, search.episode.actions
    starts = (actions[int(index)].passes for index in actions.starts if episode.can_run(int(index)))
    if FRAME_POINTER in search.switches and search.frame_grew:  # it takes a slot of the frame
        search.switches = toggled(search.switches, FRAME_POINTER)
        first = search.reference.passes if search.reference else first
    for number, passes in enumerate(list(dict.fromkeys((first, episode.task.stock, *starts)))[:_REPAIR_TRIES]):
        if not episode.current or number < tries:
            search.try_now(passes)
    fixed = () if evaluator.builder.can_skip else tuple(each for each in search.switches if each != FRAME_POINTER)
    if episode.set_back and search.switches != fixed:
        search.try_now(episode.passes, fixed)


def _with_results(plan: Plan, searches: Iterable[FunctionTries], pool: EnginePool) -> Plan:
    lists, skips, framed = dict(plan.functions), dict(plan.skips), dict.fromkeys(plan.frame_pointers, True)
    for search in searches:
        name, own = search.task.name, tuple(each for each in search.switches if each != FRAME_POINTER)
        lists[name], framed[name] = pool.spell(",".join(search.episode.passes)), FRAME_POINTER in search.switches
        if set(own) != set(skips_of(plan, name)):
            skips[name] = own
    lists = {name: passes for name, passes in lists.items() if passes != plan.default}
    return replace(plan, functions=lists, skips=skips, frame_pointers=tuple(filter(framed.get, framed)))


def _put_back(evaluator: Evaluator, plan: Plan, names: list[str], proposer: Proposer) -> Plan:
    """Give functions that no list could mend the compiler's own start, and find lists for all that this changes."""
    builder = evaluator.builder
    before = builder.staged(plan).functions
    plan = Repair(builder, evaluator.checker).put_back(plan, names)
    after = builder.staged(plan).functions
    changed = [name for name in after if name not in before or before[name].digest != after[name].digest]
    searches = open_searches(evaluator, plan, proposer, 0, changed)
    for each in searches:
        _rescue(each, each.planned, evaluator, _REPAIR_TRIES // 2 if each.task.name in plan.early.stock else 1)
    return _with_results(plan, (each for each in searches if each.episode.current), builder.pool)
