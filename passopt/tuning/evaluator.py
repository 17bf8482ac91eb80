"""Building, running and comparing a workload's candidates."""

import subprocess
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from msgspec import msgpack

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError, ToolchainError
from passopt.objectives.speed import SpeedObjective
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import SpeedPlan
from passopt.search.options import SearchOptions
from passopt.tuning.build import Build, SourceBuild
from passopt.tuning.profilers import Profiler
from passopt.tuning.program import (
    ELSEWHERE,
    FunctionId,
    LinkedProgram,
    Part,
    Profile,
)
from passopt.tuning.running import RunFailure, Runner, on_threads
from passopt.tuning.scratch import plainly_named
from passopt.tuning.workload import Workload

DEFAULT_CANDIDATES, MOST_CANDIDATES = 100, 100_000
Plans = Mapping[int, SpeedPlan]  # by source. A source with none is built as the compiler builds it
Failure = (CompileFailure, RunFailure)

_HOT_FILE_SHARE = 0.02
GENERATE = ("-fprofile-generate",)
_COUNTING_SLOWDOWN = 10


@dataclass
class CandidateBudget:
    """Counts the candidates of a tuning: the programs that are built to be run."""

    limit: int
    spent: int = 0
    progress: Callable[[int], None] | None = None  # told how many have been spent

    @property
    def left(self) -> int:
        return max(0, self.limit - self.spent)

    def part(self, limit: int) -> "CandidateBudget":
        """Return a budget of at most `limit`, whose spending counts against this one too."""
        return CandidateBudget(min(limit, self.left), progress=lambda _: self.spend())

    def spend(self) -> None:
        self.spent += 1
        if self.progress:
            self.progress(self.spent)


@dataclass(frozen=True)
class TunedBuild:
    """A program, and the plans that it was built with."""

    plans: Plans
    program: LinkedProgram


def total(profile: Profile) -> float:
    return sum(profile.values())


class ProgramEvaluator:
    """Builds and profiles a workload's candidates. Entering it builds and profiles the baseline.

    `open_build` says how the program is made.
    """

    def __init__(
        self,
        workload: Workload,
        compiler: Compiler,
        pool: EnginePool,
        profiler: Profiler,
        no_secrets: bool = False,
        open_build: Callable[[Workload, Compiler, EnginePool], Build] = SourceBuild,
    ) -> None:
        self._open_build = open_build
        self.left_alone: dict[Path, str] = {}  # the hot sources that are not among `files`, each with the reason
        self.options = SearchOptions(no_secrets=no_secrets)
        self.workload, self.compiler, self.pool, self.profiler = workload, compiler, pool, profiler
        self.failures: Counter[str] = Counter()
        self.last_failure = ""  # in words
        self.rebuilt: Counter[int] = Counter()  # how often each source was built from a plan
        self._failed: dict[Path, RunFailure] = {}
        self._exact: dict[Path, Profile] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        workload, compiler, profiler = self.workload, self.compiler, self.profiler
        with ExitStack() as stack:
            try:
                self.build = build = self._open_build(workload, compiler, self.pool)
                remembered = lru_cache(maxsize=4 * len(build.parts))
                self._built, self._repaired = remembered(self._build_part), remembered(self._repair_part)
                self.baseline = stack.enter_context(build.linked(build.parts))
                self.runner = Runner(workload, self.baseline.executable, profiler.short)
                more, self.holdouts = (
                    [Runner(workload.running(command), self.baseline.executable) for command in commands]
                    for commands in (workload.more_runs, workload.holdouts)
                )
                self.runners = [self.runner, *more]
                profiles = [profiler.profile(self.baseline, runner) for runner in self.runners]
                self._weights = [total(profiles[0]) / total(profile) for profile in profiles]
                self.baseline_profile = self._summed(profiles)
            except CompileFailure as failure:
                raise InputError(str(failure)) from failure
            except RunFailure as failure:
                raise InputError(f"{workload.name} fails under the {profiler.name} profiler: {failure}") from failure
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _summed(self, profiles: Sequence[Profile]) -> Profile:
        """Return one profile for those of all runs, in which a short run counts as much as a long one."""
        costs = defaultdict[FunctionId, float](float)
        for weight, profile in zip(self._weights, profiles, strict=True):
            for function, cost in profile.items():
                costs[function] += weight * cost
        return dict(costs)

    @cached_property
    def files(self) -> dict[int, SpeedObjective]:
        """The sources that matter to the run's time, and may be changed."""
        shares = defaultdict[int, float](float)
        for function, cost in self.baseline_profile.items():
            shares[function.source] += cost / total(self.baseline_profile)
        shares.pop(ELSEWHERE.source, None)
        files = {}
        for index in (index for index in sorted(shares) if shares[index] >= _HOT_FILE_SHARE):
            try:
                if reason := reason_not_to_try(file := self.build.objective(index, self.options)):
                    raise PassoptError(reason)
                files[index] = file
            except PassoptError as error:
                self.left_alone[self.build.sources[index]] = str(error)
        return files

    def _build_part(self, index: int, encoded: bytes) -> Part:
        file, plan = self.files[index], msgpack.decode(encoded, type=SpeedPlan)
        self.rebuilt[index] += 1
        return Part(file.build(plan), lambda: file.assembly(plan))

    def _repair_part(self, index: int, encoded: bytes) -> tuple[SpeedPlan, Part]:
        file = self.files[index]
        plan, built = file.checked(msgpack.decode(encoded, type=SpeedPlan), self._built(index, encoded).object)
        return plan, Part(built, lambda: file.assembly(plan))

    def note(self, failure: CompileFailure | RunFailure) -> None:
        """Count a candidate's failure."""
        self.failures[failure.reason] += 1
        self.last_failure = str(failure)

    def part(self, index: int, plan: SpeedPlan) -> tuple[SpeedPlan, Part]:
        """Return a source's plan as it was repaired, and what that builds. Raises CompileFailure."""
        return self._repaired(index, msgpack.encode(plan))

    @contextmanager
    def program(self, plans: Plans, checked: bool = True) -> Iterator[LinkedProgram]:
        """Give the program of `plans`. One that is not `checked` and repaired is only for measuring."""

        def part(index: int) -> Part:
            return self.part(index, plans[index])[1] if checked else self._built(index, msgpack.encode(plans[index]))

        with ExitStack() as stack:
            try:
                built = self.pool.threads.map(part, plans)
                parts = dict(enumerate(self.baseline.parts)) | dict(zip(plans, built, strict=True))
                program = stack.enter_context(self.build.linked(list(parts.values())))
            except CompileFailure as failure:
                self.note(failure)
                raise
            yield program

    def keep(self, plans: Plans) -> TunedBuild:
        """Return a program that lasts as long as the evaluator, with its plans as they were repaired."""
        program = self._stack.enter_context(self.program(plans))
        return TunedBuild({index: self.part(index, plan)[0] for index, plan in plans.items()}, program)

    def profile(self, program: LinkedProgram) -> Profile:
        """Run `program` under the profiler. One that has failed once fails from then on, without a run."""
        if failure := self._failed.get(program.executable):
            raise failure
        try:
            return self._summed([self.profiler.profile(program, runner) for runner in self.runners])
        except RunFailure as failure:
            self.note(failure)
            if program is not self.baseline:
                self._failed[program.executable] = RunFailure(failure.reason, str(failure))
            raise

    def compare(self, candidate: LinkedProgram, reference: LinkedProgram) -> tuple[Profile, Profile]:
        """Return the profiles of `candidate` and of `reference`, taken under the same conditions."""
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
        """Whether two runs can take turns on a core: the program has no threads, and writes only in its own folder."""
        return not self.baseline.waits and all(runner.isolated for runner in self.runners)


def counted_run(compiler: Compiler, executable: Path, runners: Sequence[Runner], sparse: bool = True) -> bytes:
    """Return the indexed profile of the runs. A `sparse` one lacks the functions that never ran, so none seems cold."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        with plainly_named(Path(scratch, "%m.raw")) as pattern:
            variables = {"LLVM_PROFILE_FILE": str(pattern)}
            for runner in runners:
                runner.run(executable, environment=variables, slowdown=_COUNTING_SLOWDOWN)
        merged, raw = Path(scratch, "merged"), Path(scratch).glob("*.raw")
        asked = subprocess.run([*compiler.command, "-print-prog-name=llvm-profdata"], capture_output=True)
        tool = asked.stdout.strip() or b"llvm-profdata"
        try:
            subprocess.run([tool, "merge", f"--sparse={sparse:d}", "-o", merged, *raw], capture_output=True, check=True)
        except FileNotFoundError as error:
            raise ToolchainError(f"llvm-profdata is missing: install llvm-{compiler.major}") from error
        except subprocess.CalledProcessError as error:
            raise ToolchainError("the run left no counts that llvm-profdata can read") from error
        return merged.read_bytes()


def branch_counts(evaluator: ProgramEvaluator, optimised: bool = False) -> bytes:
    """Return how often each branch of the hot files, or of their `optimised` IR, goes each way, as a plan holds it."""
    parts = list(evaluator.baseline.parts)
    for index, file in evaluator.files.items():
        if file.may_restage:
            parts[index] = replace(parts[index], object=file.counting_object(optimised))
    try:
        with evaluator.build.linked(parts, GENERATE) as program:
            return zlib.compress(counted_run(evaluator.compiler, program.executable, evaluator.runners))
    except CompileFailure as failure:
        major = evaluator.compiler.major
        raise ToolchainError(f"LLVM's profile runtime does not link: install libclang-rt-{major}-dev") from failure
