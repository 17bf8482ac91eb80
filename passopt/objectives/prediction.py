"""A speed plan with no workload: the policy's word for it. It is predicted, not measured."""

from dataclasses import replace

import numpy as np

from passopt.catalogue import Passes
from passopt.compiler.unit import Unit
from passopt.engines.features import FEATURE_NAMES
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.objectives.speed_replay import built, kept
from passopt.objectives.speed_staging import SpeedStaging, with_lists
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import SpeedPlan
from passopt.plans.task import FunctionTask
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposer
from passopt.policy.speed_actions import GENTLE_EDITS
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.tuning.hot_functions import WHOLE_RUN

_LOOPS = FEATURE_NAMES.index("loops")
_ASSUMED_COST = WHOLE_RUN // 3  # with no profile, each function is treated as a typical hot one


def _first_edit(
    file: SpeedStaging, plan: SpeedPlan, task: FunctionTask, proposer: Proposer, rng: np.random.Generator
) -> Passes:
    actions, info = proposer.actions, file.pool.info
    gentle = np.array([action in GENTLE_EDITS for action in actions.actions])
    episode = Episode(task, actions, gentle & actions.available(info.passes, info.runs_modules), retry=False)
    episode.record(task.stock, file.preview(with_lists(plan, {task.name: task.stock}), task.slice, _ASSUMED_COST))
    return next((proposal.passes for proposal in proposer.proposals(episode, rng)), task.stock)


def predict(unit: Unit, pool: EnginePool, proposer: Proposer, options: SearchOptions) -> Outcome:
    """Each function with a loop gets the proposer's first choice among the edits that risk little."""
    file = SpeedStaging(unit, pool, options.excluded, options.no_secrets)
    try:
        if reason := reason_not_to_try(file.rules):
            return kept(file, reason)
        plan, rng = file.plan(), np.random.default_rng(options.seed)
        if not (tasks := [task for task in file.tasks(plan) if task.slice.features[_LOOPS]]):
            return kept(file, "no function has a loop")
        lists = {}
        for task in tasks:
            lists[task.name] = _first_edit(file, plan, task, proposer, rng)
            if options.progress:
                options.progress(len(lists), len(tasks))
        return replace(built(file, with_lists(plan, lists)), tries=len(lists))
    except CompileFailure as failure:
        return replace(kept(file, f"the module stage failed: {failure}"), timeouts=int(failure.reason == "timeout"))
