"""Finding a list of passes for every function of a staged module, with a list that passes the checks for each."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from passopt.catalogue import Passes, split_pipeline
from passopt.engines.interface import Measurement
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.plans.plan import Plan
from passopt.plans.staging import StagedModule
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposer
from passopt.search.function_search import record, search_functions
from passopt.search.repair import Repair
from passopt.search.verdict import Candidate
from passopt.search.vetting import Vetting
from passopt.search.whole_tries import WholeTries

_REPAIR_TRIES = 6  # for a function that the checks have set back. They are not charged


def _episodes(
    tries: WholeTries, staged: StagedModule, proposer: Proposer, names: Iterable[str] | None = None
) -> tuple[list[Episode], Vetting]:
    staging, info = tries.staging, tries.staging.pool.info
    available, tasks = proposer.actions.available(info.passes, info.runs_modules), staging.tasks(staged, names)
    vetting = Vetting(tries.checker, staging, staged)
    vetting.know(tasks)
    return [Episode(task, proposer.actions, available) for task in tasks], vetting


def _rescue(episode: Episode, pool: EnginePool, vetting: Vetting, first: Passes, tries: int = 1) -> None:
    """Try `first`, the stock passes and the mined lists: `tries` of them, and more until one passes the checks."""
    actions = episode.actions
    starts = (actions[int(index)].passes for index in actions.starts if episode.mask()[index])
    for number, passes in enumerate(list(dict.fromkeys((first, episode.task.stock, *starts)))[:_REPAIR_TRIES]):
        if not episode.current or number < tries:
            with suppress(CompileFailure):
                record(episode, passes, pool.attempt(episode.task.slice, passes, episode.known), vetting)


def _with_lists(plan: Plan, episodes: Iterable[Episode], pool: EnginePool) -> Plan:
    lists = plan.functions | {episode.task.name: pool.spell(",".join(episode.passes)) for episode in episodes}
    return replace(plan, functions={name: passes for name, passes in lists.items() if passes != plan.default})


def _put_back(
    tries: WholeTries, staged: StagedModule, plan: Plan, names: list[str], proposer: Proposer
) -> tuple[StagedModule, Plan]:
    """Give functions that no list could mend the compiler's own start, and find lists for all that this changes."""
    staging, pool, before = tries.staging, tries.staging.pool, staged.functions
    plan = Repair(staging, tries.checker).put_back(plan, names)
    assert plan.stage
    staged = staging.stage(plan.stage)
    changed = [
        name for name, now in staged.functions.items() if name not in before or before[name].digest != now.digest
    ]
    episodes, vetting = _episodes(tries, staged, proposer, changed)
    for episode in episodes:
        name = episode.task.name
        _rescue(
            episode,
            pool,
            vetting,
            split_pipeline(plan.passes_of(name)),
            _REPAIR_TRIES // 2 if name in plan.stage.stock else 1,
        )
    return staged, _with_lists(plan, (episode for episode in episodes if episode.current), pool)


def search_passes(
    tries: WholeTries, staged: StagedModule, measured: Mapping[bytes, Measurement], proposer: Proposer, allowed: int
) -> Candidate:
    """Return the object in which each function has the best passes found. `measured` has tries of the general list."""
    pool, plan = tries.staging.pool, tries.plan_for(staged.stage)
    if "functions" not in tries.options.levers:
        return tries.build(staged, plan, free=True)
    episodes, vetting = _episodes(tries, staged, proposer)
    for episode in episodes:
        if measurement := measured.get(episode.task.slice.bitcode):
            record(episode, tries.general, measurement, vetting)
    search_functions(episodes, proposer, pool, tries.budget, allowed, tries.options.seed, tries.report, vetting)
    for episode in episodes:
        if episode.set_back:
            _rescue(episode, pool, vetting, episode.task.stock)
    plan = _with_lists(plan, (episode for episode in episodes if episode.steps), pool)
    failed = [episode.task.name for episode in episodes if episode.steps and not episode.current]
    if failed and not staged.stage.optimised:
        staged, plan = _put_back(tries, staged, plan, failed, proposer)
    return tries.build(staged, plan, free=True)
