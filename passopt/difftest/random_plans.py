"""Plans that no search would choose, so that every pass meets IR that it does not expect."""

import random
from collections.abc import Callable, Sequence
from itertools import compress

from msgspec.structs import replace

from passopt import catalogue
from passopt.levers import codegen_options
from passopt.objectives.speed_staging import COMPILERS_OWN, SpeedStaging, with_lists
from passopt.plans import size_pipelines, speed_pipelines
from passopt.plans.plan import ModuleStage, Plan, SpeedPlan
from passopt.plans.staging import StagedModule, Staging
from passopt.policy.actions import Action, ActionSet
from passopt.policy.speed_actions import speed_action_names

_LONGEST_LIST = 30
_MOST_STOCK_EDITS = 12


def _random_backend(staging: Staging, rng: random.Random) -> tuple[str, ...]:
    """Mostly the usual set, since every other needs a worker of its own."""
    options = staging.first_stage.backend
    others = codegen_options.options_for(staging.unit.baseline.architecture) if options else ()
    return codegen_options.toggled(options, *rng.sample(others, min(len(others), rng.choice((0, 0, 0, 4)))))


def _random_stage(staging: Staging, rng: random.Random) -> ModuleStage:
    if staging.first_stage.optimised:
        return staging.first_stage
    if rng.random() < 0.1:
        return ModuleStage()
    graph, share = staging.graph(), rng.choice((0.0, 0.2, 0.6, 1.0))
    overrides = graph.overrides(staging.stage(staging.first_stage).functions, {}) if share else []
    pipeline = rng.choice(list(size_pipelines.STAGES.values()))
    inlining = {override.callee: override.decision for override in overrides if rng.random() < share}
    return ModuleStage(size_pipelines.PREPARE, inlining, staging.pool.spell(pipeline))


def _random_passes(choices: Sequence[str], rng: random.Random) -> str:
    """Either any list at all, or the stock one with edits, which is more like what a search keeps."""
    if rng.random() < 0.6:
        return ",".join(rng.choices(choices, k=rng.randint(1, _LONGEST_LIST)))
    return _edited_stock(choices, rng, 0.7, _MOST_STOCK_EDITS)


def _edited_stock(choices: Sequence[str], rng: random.Random, share_kept: float, most_added: int) -> str:
    passes = [name for name in catalogue.STOCK if name in choices and rng.random() < share_kept]
    for name in rng.choices(choices, k=rng.randint(1, most_added)):
        passes.insert(rng.randint(0, len(passes)), name)
    return ",".join(passes)


def _plan_for(
    staging: Staging, stage: ModuleStage, rng: random.Random, extra: Sequence[str], draw: Callable[[list[str]], str]
) -> tuple[Plan, StagedModule]:
    pool, staged = staging.pool, staging.stage(stage)
    choices = [*(name for name in catalogue.FUNCTION_PASSES if name in pool.info.passes), *extra]
    plan = Plan(
        engine=pool.info.name,
        llvm=pool.info.llvm_version,
        stage=staged.stage,
        functions={name: pool.spell(draw(choices)) for name in staged.functions if name not in staging.frozen},
        frozen=tuple(sorted(staging.frozen)),
        ending=rng.choice(list(size_pipelines.ENDINGS.values())) if pool.info.runs_modules else "",
    )
    return plan, staged


def random_plan(staging: Staging, rng: random.Random, extra_passes: Sequence[str] = ()) -> tuple[Plan, StagedModule]:
    """`extra_passes` are drawn along with the catalogue's."""
    stage = replace(_random_stage(staging, rng), backend=_random_backend(staging, rng))
    return _plan_for(staging, stage, rng, extra_passes, lambda choices: _random_passes(choices, rng))


def likely_plan(
    staging: Staging, rng: random.Random, backend_rng: random.Random, extra_passes: Sequence[str] = ()
) -> Plan:
    """Return a random plan that is near enough to the stock passes to give a smaller object fairly often."""
    stage = replace(_random_stage(staging, rng), backend=_random_backend(staging, backend_rng))
    return _plan_for(staging, stage, rng, extra_passes, lambda choices: _edited_stock(choices, rng, 0.85, 4))[0]


def random_speed_plan(file: SpeedStaging, rng: random.Random) -> tuple[SpeedPlan, StagedModule]:
    """A few of a speed policy's edits on each function, and passes at any place, under any options."""
    plan, info = file.plan(rng.choice((*speed_pipelines.STAGES, COMPILERS_OWN))), file.pool.info
    assert plan.stage
    if not plan.frozen:
        rivals = codegen_options.speed_choices(file.unit.baseline.architecture)
        options = codegen_options.toggled(plan.stage.backend, *map(rng.choice, rng.sample(rivals, rng.randint(0, 4))))
        plan = replace(plan, stage=replace(plan.stage, backend=options), inline_threshold=rng.choice((None, 60, 1000)))
    actions = ActionSet(speed_action_names())
    edits = list(compress(actions.actions, actions.available(info.passes, info.runs_modules)))
    edits += [Action("insert", (name,)) for name in catalogue.SPEED_PASSES if name in info.passes]
    staged, lists = file.staged(plan), {}
    for name in sorted(staged.functions.keys() - file.rules.frozen):
        lists[name] = catalogue.split_pipeline(plan.default)
        for edit in rng.choices(edits, k=rng.randint(1, _MOST_STOCK_EDITS)):
            lists[name] = edit.apply(lists[name])
    return with_lists(plan, lists), staged
