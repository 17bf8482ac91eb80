"""The episodes that train the file advisor. Each puts choices for one hot file before it, round by round.

Rewards are measured with the safety checks on, so a choice earns only what is left after its repair. A try earns what
fresh runs bear out, as in a search: one noisy run would make every choice look worth trying.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial

import numpy as np

from passopt.plans.plan import SpeedPlan
from passopt.policy.advice import LEAVE, TRY, reward
from passopt.policy.network import Floats
from passopt.tuning.evaluator import Failure
from passopt.tuning.hot_files import HotFiles, savings
from passopt.tuning.program import LinkedProgram, Part
from passopt.tuning.running import on_threads
from passopt.tuning.savings import lasting

_ROUNDS, _CHOICES = 3, 6
_STAGE_ODDS = (6.0, 1.0, 0.5)  # in each round, against any other choice: a search settles the early pipeline first


class FileConsultation:
    """One episode of the file advisor. The file is drawn by its share of the time, and the others stay as they are."""

    def __init__(self, files: HotFiles, rng: np.random.Generator) -> None:
        self._files, self._evaluator, self._rng, self._round = files, files.evaluator, rng, 0
        odds = np.array([files.shares[index] for index in self._evaluator.files]) ** 2  # a small share is mostly noise
        self._index = int(rng.choice(list(self._evaluator.files), p=odds / odds.sum()))
        self._plan, self._part = self._built(files.first_plan(self._index))
        self.program = f"{self._evaluator.workload.name}/{self._evaluator.build.sources[self._index].name}"
        self.target, self.tries = self._part.object.architecture, 0
        self._ask()

    def _built(self, plan: SpeedPlan) -> tuple[SpeedPlan, Part]:
        return self._evaluator.part(self._index, plan)

    def _ask(self) -> None:
        choices = self._files.choices(self._index, self._plan) if self._round < _ROUNDS else []
        keys = [self._rng.exponential() / (_STAGE_ODDS[self._round] if each.restages else 1) for each in choices]
        self._choices = [choices[at] for at in np.argsort(keys)[:_CHOICES]]
        self._question = self._files.question(self._index, self._plan, self._choices)
        self.names = list(map(str, self._choices))

    @property
    def observations(self) -> Floats:
        return self._question.observe()

    def answer(self, advice: Sequence[int]) -> list[float]:
        """Measure the choices that are not left, return each one's reward, and go on from the best."""
        built, first, kept = dict[int, tuple[SpeedPlan, Part]](), dict[int, float](), dict[int, float]()
        for at in (at for at, each in enumerate(advice) if each != LEAVE):
            self.tries += 1
            with suppress(*Failure):
                plan, part = self._built(self._files.applied(self._index, self._plan, self._choices[at]))
                if part.object.content != self._part.object.content:
                    built[at] = plan, part
        with suppress(*Failure), ExitStack() as stack:
            programs = {at: stack.enter_context(self._linked(part)) for at, (_, part) in built.items()}
            if programs:
                measure = partial(self._savings, stack.enter_context(self._linked(self._part)), programs)
                kept = lasting(first := measure(programs), measure, self._evaluator.profiler.noisy)
        scale = self._question.scale
        rewards = [reward(each, (kept if each == TRY else first).get(at, 0), scale) for at, each in enumerate(advice)]
        if kept:
            self._plan, self._part = built[max(kept, key=kept.__getitem__)]
        self._round += 1
        self._ask()
        return rewards

    def _linked(self, part: Part) -> AbstractContextManager[LinkedProgram]:
        parts = self._evaluator.baseline.parts
        return self._evaluator.build.linked([part if at == self._index else each for at, each in enumerate(parts)])

    def _savings(
        self, reference: LinkedProgram, programs: Mapping[int, LinkedProgram], wanted: Collection[int]
    ) -> dict[int, float]:
        """Return the share of the run that each `wanted` program saves. One run of `reference` serves them all."""
        evaluator, runs = self._evaluator, [reference, *(programs[at] for at in wanted)]
        together = evaluator.shares_a_core
        theirs, *ours = on_threads(evaluator.profile, runs, pinned=True) if together else map(evaluator.profile, runs)
        return {at: savings(each, theirs, [self._index])[self._index] for at, each in zip(wanted, ours, strict=True)}
