"""One run of `passopt adapt`: learn on some of a project's functions, and let the others decide."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from passopt.adaptation.choices import gather_choices, measure_starts
from passopt.adaptation.default_search import DefaultsSearch
from passopt.adaptation.list_search import with_own_lists
from passopt.adaptation.splits import Clock, Splits
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.mining.evaluator import FunctionEvaluator
from passopt.mining.examples import Examples
from passopt.objectives.size import SizeObjective
from passopt.plans.task import FunctionTask
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.budget import EFFORTS
from passopt.search.options import SearchOptions
from passopt.search.size_search import starting_plan

ADAPTED = "adapted"  # the method in such a policy's spec
_DEFAULTS_UNTIL, _STARTS_UNTIL, _LISTS_UNTIL = 0.55, 0.75, 0.93  # shares of the time
_INSTRUCTIONS = range(12, 3000)  # of a function worth learning from


class Gains(Struct, frozen=True):
    """The gains on one split at fast effort, by total bytes, before and after adapting."""

    functions: int
    baseline_bytes: int
    before: float
    after: float
    parts: dict[str, float] = {}  # after each step of learning


@dataclass(frozen=True)
class Adaptation:
    """The policy that `passopt adapt` saves, and the figures that it reports."""

    policy: Policy  # the new one if it is better, or else the old
    improved: bool
    training_functions: int
    held_back: Gains
    test: Gains | None
    seconds: float  # without the test


@dataclass(frozen=True)
class Adapter:
    """Fits a policy to a project in three steps: its defaults, its leading lists, and its weights."""

    pool: EnginePool
    threads: Executor  # for whole shards, whose searches need the pool's own threads
    clock: Clock
    fine_tuned: Callable[[Policy, Examples], Policy]
    say: Callable[[str], None]
    seed: int = 0

    def _gain(self, policy: Policy, shards: Sequence[Unit]) -> float:
        proposer, options = PolicyProposer(policy), SearchOptions(EFFORTS["fast"], self.seed)
        outcomes = self.threads.map(lambda shard: SizeObjective(shard, self.pool, options).search(proposer), shards)
        return 1 - sum(outcome.result.size for outcome in outcomes) / max(1, _bytes(shards))

    def _until(self, share: float) -> Callable[[], bool]:
        return lambda: self.clock.share < share

    def _evaluators(self, policy: Policy, objectives: Sequence[SizeObjective]) -> list[FunctionEvaluator]:
        """Return as many different functions as there is time to measure every start on."""

        def tasks_of(objective: SizeObjective) -> list[FunctionTask]:
            with suppress(CompileFailure):
                return objective.tasks(starting_plan(objective, objective.first_plan(), policy.actions))
            return []

        def measured(task: FunctionTask) -> FunctionEvaluator | None:
            if self.clock.share >= _STARTS_UNTIL:
                return None
            measure_starts(evaluator := FunctionEvaluator(task, self.pool), policy.actions)
            return evaluator

        found = {task.slice.bitcode: task for tasks in self.threads.map(tasks_of, objectives) for task in tasks}
        tasks = [task for task in found.values() if task.instructions in _INSTRUCTIONS]
        order = np.random.default_rng(self.seed).permutation(len(tasks))
        return list(filter(None, self.threads.map(measured, [tasks[index] for index in order])))

    def _learn(self, policy: Policy, shards: Sequence[Unit], reserve: float) -> dict[str, Policy]:
        """Return the policy after each step of learning, and leave a `reserve` share of the time unused."""
        objectives = [SizeObjective(shard, self.pool) for shard in shards]
        self.say("choosing the module pipelines and the code generator's options")
        found = DefaultsSearch(objectives, policy.actions, self.threads, self._until(_DEFAULTS_UNTIL)).run()
        steps = {"habits": (policy := replace(policy, defaults=None if found == ProjectDefaults() else found))}
        if evaluators := self._evaluators(policy, objectives):
            self.say(f"fitting lists of passes to {len(evaluators)} functions")
            has_time = self._until(_LISTS_UNTIL - reserve)
            steps["lists"] = with_own_lists(policy, evaluators, has_time, self.seed)
            self.say("fine-tuning")
            choices = gather_choices(steps["lists"], evaluators, self.pool, self.seed)
            steps["weights"] = self.fine_tuned(steps["lists"], choices)
        return steps

    def adapt(self, start: Policy, rivals: Sequence[Policy], splits: Splits) -> Adaptation:
        """Train from `start`. Keep the result if it beats all `rivals` on the held-back functions."""
        trained, held_back, begun = _functions(splits.training), splits.held_back, self.clock.share
        self.say(f"training on {trained} functions, and holding {_functions(held_back)} back")
        gains = [self._gain(rival, held_back) for rival in rivals]
        old, before = rivals[gains.index(max(gains))], max(gains)
        steps = self._learn(start, splits.training, reserve=self.clock.share - begun)
        *_, new = steps.values()
        after = self._gain(new, held_back)
        about = {"method": ADAPTED, "functions": trained, "held_back_gain": after, "origin": dict(start.training or {})}
        seconds, test = self.clock.seconds, None
        if shards := splits.test:
            self.say(f"testing on {_functions(shards)} more functions")
            parts = {name: self._gain(policy, shards) for name, policy in steps.items()}
            first, (*_, last) = self._gain(old, shards), parts.values()
            test = Gains(_functions(shards), _bytes(shards), first, last if after > before else first, parts)
        return Adaptation(
            policy=replace(new, training=about) if after > before else old,
            improved=after > before,
            training_functions=trained,
            held_back=Gains(_functions(held_back), _bytes(held_back), before, after),
            test=test,
            seconds=seconds,
        )


def _functions(shards: Sequence[Unit]) -> int:
    return sum(len(shard.baseline.functions) for shard in shards)


def _bytes(shards: Sequence[Unit]) -> int:
    return sum(shard.baseline.size for shard in shards)
