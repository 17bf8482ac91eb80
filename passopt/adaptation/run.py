"""One run of `passopt adapt`: learn on some of a project's functions, and let the others decide."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from passopt.adaptation.choices import Choices, gather_choices, measure_starts
from passopt.adaptation.clock import Clock
from passopt.adaptation.habit_search import HabitSearch, fast_start
from passopt.adaptation.list_search import with_own_lists
from passopt.adaptation.sides import Sides
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.mining.probe import Probe
from passopt.plans.staging import Staging
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import Policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.budget import EFFORTS
from passopt.search.options import SearchOptions
from passopt.search.size_search import search

ADAPTED = "adapted"  # the method in such a policy's spec
_HABITS_UNTIL, _STARTS_UNTIL, _LISTS_UNTIL = 0.55, 0.75, 0.93  # shares of the time
_INSTRUCTIONS = range(12, 3000)  # of a function worth learning from


class Gains(Struct, frozen=True):
    """At fast effort, by total bytes."""

    functions: int
    baseline_bytes: int
    before: float
    after: float
    parts: dict[str, float] = {}  # after each step of learning


@dataclass(frozen=True)
class Adaptation:
    policy: Policy  # the new one if it is better, or else the old
    improved: bool
    training_functions: int
    held_back: Gains
    test: Gains | None
    seconds: float  # without the test


@dataclass(frozen=True)
class Adapter:
    pool: EnginePool
    threads: Executor  # for whole pieces, whose searches need the pool's own threads
    clock: Clock
    fine_tuned: Callable[[Policy, Choices], Policy]
    say: Callable[[str], None]
    seed: int = 0

    def _gain(self, policy: Policy, pieces: Sequence[Unit]) -> float:
        proposer, options = PolicyProposer(policy), SearchOptions(EFFORTS["fast"], self.seed)
        sizes = self.threads.map(lambda piece: search(piece, self.pool, proposer, options).result.size, pieces)
        return 1 - sum(sizes) / max(1, _bytes(pieces))

    def _until(self, share: float) -> Callable[[], bool]:
        return lambda: self.clock.share < share

    def _probes(self, policy: Policy, stagings: Sequence[Staging]) -> list[Probe]:
        """As many different functions as there is time to measure every start on."""

        def probes_of(staging: Staging) -> list[Probe]:
            with suppress(CompileFailure):
                return [Probe(task, self.pool) for task in staging.tasks(fast_start(staging, policy.actions)[1])]
            return []

        def measured(probe: Probe) -> Probe | None:
            if self.clock.share >= _STARTS_UNTIL:
                return None
            measure_starts(probe, policy.actions, self.pool)
            return probe

        found = {probe.task.slice.bitcode: probe for each in self.threads.map(probes_of, stagings) for probe in each}
        probes = [probe for probe in found.values() if probe.task.instructions in _INSTRUCTIONS]
        order = np.random.default_rng(self.seed).permutation(len(probes))
        return list(filter(None, self.threads.map(measured, [probes[index] for index in order])))

    def _learn(self, policy: Policy, pieces: Sequence[Unit], reserve: float) -> dict[str, Policy]:
        """The policy after each step. A `reserve` of the time is left over."""
        stagings = [Staging(piece, self.pool) for piece in pieces]
        self.say("choosing the stage, the ending and the back-end options")
        habits = HabitSearch(stagings, policy.actions, self.threads, self._until(_HABITS_UNTIL)).run()
        steps = {"habits": (policy := replace(policy, defaults=None if habits == ProjectDefaults() else habits))}
        if probes := self._probes(policy, stagings):
            self.say(f"fitting lists of passes to {len(probes)} functions")
            steps["lists"] = with_own_lists(policy, probes, self.pool, self._until(_LISTS_UNTIL - reserve), self.seed)
            self.say("fine-tuning")
            choices = gather_choices(steps["lists"], probes, self.pool, self.seed)
            steps["weights"] = self.fine_tuned(steps["lists"], choices)
        return steps

    def adapt(self, start: Policy, rivals: Sequence[Policy], sides: Sides) -> Adaptation:
        """The old policy is the best of `rivals` on the held-back functions."""
        trained, held_back, begun = _functions(sides.training), sides.held_back, self.clock.share
        self.say(f"training on {trained} functions, and holding {_functions(held_back)} back")
        gains = [self._gain(rival, held_back) for rival in rivals]
        old, before = rivals[gains.index(max(gains))], max(gains)
        steps = self._learn(start, sides.training, reserve=self.clock.share - begun)
        *_, new = steps.values()
        after = self._gain(new, held_back)
        about = {"method": ADAPTED, "functions": trained, "held_back_gain": after, "origin": dict(start.training or {})}
        seconds, test = self.clock.seconds, None
        if pieces := sides.test:
            self.say(f"testing on {_functions(pieces)} more functions")
            parts = {name: self._gain(policy, pieces) for name, policy in steps.items()}
            first, (*_, last) = self._gain(old, pieces), parts.values()
            test = Gains(_functions(pieces), _bytes(pieces), first, last if after > before else first, parts)
        return Adaptation(
            policy=replace(new, training=about) if after > before else old,
            improved=after > before,
            training_functions=trained,
            held_back=Gains(_functions(held_back), _bytes(held_back), before, after),
            test=test,
            seconds=seconds,
        )


def _functions(pieces: Sequence[Unit]) -> int:
    return sum(len(piece.baseline.functions) for piece in pieces)


def _bytes(pieces: Sequence[Unit]) -> int:
    return sum(piece.baseline.size for piece in pieces)
