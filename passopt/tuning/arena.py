"""Where a workload's candidates are built, run and compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

from msgspec import msgpack

from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, front_end_bitcode, language_of
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.objectives.speed_staging import SpeedStaging
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import SpeedPlan
from passopt.tuning.processes import RunFailure, on_threads
from passopt.tuning.profilers import Profile, Profiler
from passopt.tuning.program import ELSEWHERE, Part, Program, check_workload, compile_flags, linked, plain_part
from passopt.tuning.running import Runner
from passopt.tuning.workload import Workload

Plans = Mapping[int, SpeedPlan]  # by source. A source with none is built as the compiler builds it
Failure = (CompileFailure, RunFailure)

_HOT_FILE_SHARE = 0.02


@dataclass(frozen=True)
class Build:
    plans: Plans
    program: Program


def total(profile: Profile) -> float:
    return sum(profile.values())


class Arena:
    def __init__(
        self, workload: Workload, compiler: Compiler, pool: EnginePool, profiler: Profiler, no_secrets: bool = False
    ) -> None:
        self.no_secrets = no_secrets
        self.workload, self.compiler, self.pool, self.profiler = workload, compiler, pool, profiler
        self.failures: Counter[str] = Counter()
        self._failed: dict[Path, RunFailure] = {}
        self._exact: dict[Path, Profile] = {}
        self._stack = ExitStack()
        self._part = lru_cache(maxsize=4 * len(workload.sources))(self._build_part)

    def __enter__(self) -> Self:
        check_workload(self.workload)
        with ExitStack() as stack:
            try:
                parts = list(
                    self.pool.threads.map(partial(plain_part, self.workload, self.compiler), self.workload.sources)
                )
                self.baseline = stack.enter_context(linked(self.workload, self.compiler, parts))
                self.runner = Runner(self.workload, self.baseline.executable, self.profiler.short)
                self.baseline_profile = self.profiler.profile(self.baseline, self.runner)
            except CompileFailure as failure:
                raise InputError(str(failure)) from failure
            except RunFailure as failure:
                raise InputError(
                    f"{self.workload.name} fails under the {self.profiler.name} profiler: {failure}"
                ) from failure
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def files(self) -> dict[int, SpeedStaging]:
        """The sources that matter to the run's time, and may be changed."""
        shares = defaultdict[int, float](float)
        for function, cost in self.baseline_profile.items():
            shares[function.source] += cost / total(self.baseline_profile)
        hot = [
            index for index, share in sorted(shares.items()) if share >= _HOT_FILE_SHARE and index != ELSEWHERE.source
        ]
        files = {index: SpeedStaging(self._unit(index), self.pool, no_secrets=self.no_secrets) for index in hot}
        return {index: file for index, file in files.items() if not reason_not_to_try(file.rules)}

    def _unit(self, index: int) -> Unit:
        workload, flags = self.workload, compile_flags(self.workload)
        source = workload.sources[index]
        bitcode = front_end_bitcode(self.compiler, flags, source, language_of(source, flags), workload.folder)
        return Unit(str(source), self.compiler, flags, bitcode, self.baseline.parts[index].object, workload.folder)

    def _build_part(self, index: int, encoded: bytes) -> tuple[SpeedPlan, Part]:
        file = self.files[index]
        plan, built = file.checked(msgpack.decode(encoded, type=SpeedPlan), linked=True)
        return plan, Part(built, lambda: file.assembly(plan))

    @contextmanager
    def program(self, plans: Plans) -> Iterator[Program]:
        with ExitStack() as stack:
            try:
                built = self.pool.threads.map(lambda index: self._part(index, msgpack.encode(plans[index]))[1], plans)
                parts = dict(enumerate(self.baseline.parts)) | dict(zip(plans, built, strict=True))
                program = stack.enter_context(linked(self.workload, self.compiler, list(parts.values())))
            except CompileFailure as failure:
                self.failures[failure.reason] += 1
                raise
            yield program

    def keep(self, plans: Plans) -> Build:
        """Return a program that lasts as long as the arena, with its plans as they were repaired."""
        program = self._stack.enter_context(self.program(plans))
        return Build({index: self._part(index, msgpack.encode(plan))[0] for index, plan in plans.items()}, program)

    def profile(self, program: Program) -> Profile:
        """A program that has failed once is not trusted again."""
        if failure := self._failed.get(program.executable):
            raise failure
        try:
            return self.profiler.profile(program, self.runner)
        except RunFailure as failure:
            self.failures[failure.reason] += 1
            if program is not self.baseline:
                self._failed[program.executable] = RunFailure(failure.reason, str(failure))
            raise

    def compare(self, candidate: Program, reference: Program) -> tuple[Profile, Profile]:
        """A profile of each, in that order."""
        if not self.profiler.noisy:
            if reference.executable not in self._exact:
                self._exact[reference.executable] = self.profile(reference)
            return self.profile(candidate), self._exact[reference.executable]
        if not self.shares_a_core:
            return self.profile(candidate), self.profile(reference)
        # On one core they take turns every few milliseconds, so a busy machine slows both alike.
        first, second = on_threads(self.profile, (candidate, reference), pinned=True)
        return first, second

    @cached_property
    def shares_a_core(self) -> bool:
        """Not a program with threads, nor one whose two runs would write to the same file."""
        return not self.baseline.waits and self.runner.isolated
