"""Testing one program: build it with the policy's plans and with random ones, and compare it with its baseline."""

import random
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, language_of, load_unit
from passopt.difftest.execution import NOT_LINKED, PATIENT_MILLISECONDS, Execution, execute
from passopt.difftest.programs import SourceProgram
from passopt.engines.interface import Look, Measurement, Slice
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, PassoptError, ToolchainError
from passopt.objectives.objective import Objective, objective_named
from passopt.objects.object_file import ObjectFile
from passopt.plans.lever import Sampling
from passopt.plans.plan import Plan
from passopt.policy.proposers import Proposer
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.reduction import fewest
from passopt.storage import attempting, read_bytes, write_atomically

_HASTY_MILLISECONDS = 60  # a generated program ends at once, or never
_WITHOUT_PASSES = {"site": "an inlined site", "frame": "a frame pointer"}  # what to call these levers' decisions

_PlannedObject = tuple[Plan, ObjectFile]


@dataclass(frozen=True)
class TrialFinding:
    """A build that differs from its baseline, or a plan on which LLVM failed."""

    program: str
    target: str
    origin: str  # of the plans: "policy", "random", "replayed" or "LTO"
    problem: str
    passes: list[str]  # those left in the reduced plans
    folder: str  # with the sources and the plans


@dataclass
class TrialTally:
    """What one or more trials did and found."""

    programs: Counter[str] = field(default_factory=Counter)  # tested, by target
    skipped: Counter[str] = field(default_factory=Counter)  # programs, by reason
    builds: Counter[str] = field(default_factory=Counter)  # that were run and compared, by origin
    passes: Counter[str] = field(default_factory=Counter)  # runs of each, in those builds
    kinds: Counter[str] = field(default_factory=Counter)  # lever programs that have each
    levers: Counter[str] = field(default_factory=Counter)  # lever programs whose kept plans use each
    problems: Counter[str] = field(default_factory=Counter)  # lever programs' mismatches, by comparison and kind
    failures: Counter[str] = field(default_factory=Counter)  # of LLVM, by cause: each costs a try and harms nothing
    failed_plans: list[TrialFinding] = field(default_factory=list)  # the first random plan of each cause
    mismatches: list[TrialFinding] = field(default_factory=list)

    def add(self, other: "TrialTally") -> None:
        for name, mine in vars(self).items():
            mine += getattr(other, name)


@dataclass(frozen=True)
class TrialOptions:
    """The settings that all trials of a campaign share."""

    proposer: Proposer
    folder: Path  # for what is found
    budget: int = 2  # of the policy's search; 0 leaves it out
    random_builds: int = 1
    extra_passes: tuple[str, ...] = ()  # from outside the catalogue, to vet them
    objective: str = "size"
    policy: Path | None = None  # the proposer's, if it is not the shipped one, for links through the launcher


def _built(file: Objective, plan: Plan) -> ObjectFile | str:
    """Return the object that `plan` gives, or the cause of LLVM's failure."""
    try:
        return file.build(plan)
    except CompileFailure as failure:
        return cause_of(failure)


def cause_of(failure: CompileFailure) -> str:
    """Return the failure's message without the names and numbers that would make each one differ."""
    detail = re.sub(r"(?<!\w)'[^']*'?|[%@][\w.]+|(?<!status -)\b\d[\w.]*", "_", str(failure))
    return f"{failure.reason}: {detail.removesuffix(' in pipeline _'):.160}"


class WatchedPool(EnginePool):
    """A pool that counts the failed tries which a search passes over. It serves one trial at a time."""

    def __init__(self, library: str) -> None:
        super().__init__(library, jobs=1)
        self.failures: Counter[str] = Counter()
        self.reduced_causes: set[str] = set()

    @contextmanager
    def _counting(self) -> Iterator[None]:
        try:
            yield
        except CompileFailure as failure:
            self.failures[cause_of(failure)] += 1
            raise

    def look(self, piece: Slice, passes: Sequence[str], known: Sequence[bytes] = ()) -> Look:
        with self._counting():
            return super().look(piece, passes, known)

    def attempt(self, piece: Slice, passes: Sequence[str], known: Sequence[bytes] = ()) -> Measurement:
        with self._counting():
            return super().attempt(piece, passes, known)


def passes_in(plan: Plan, functions: Sequence[str] = ()) -> list[str]:
    """Return each pass, option and way of inlining that `plan` decides on, once for each use."""
    decisions = objective_named(plan.objective).decisions(plan, functions)
    return [
        _WITHOUT_PASSES.get(each.part, each.passes)
        for each in decisions
        if each.part != "stage" and (each.function or each.part != "function")
    ]


class BaseTrial:
    """What both kinds of trial do: compile a program's files, keep a tally, and save what is found."""

    def __init__(self, compiler: Compiler, pool: WatchedPool, options: TrialOptions) -> None:
        self._compiler, self._pool, self._options = compiler, pool, options
        self._objective, self._tally = objective_named(options.objective), TrialTally()
        pool.failures = self._tally.failures

    def _units(self, sources: Sequence[Path], flags: Sequence[str]) -> list[Unit]:
        return [load_unit(path, (*flags, self._objective.level), self._compiler, self._pool) for path in sources]

    def _search(self, unit: Unit, seed: int) -> Outcome:
        options = self._options
        return self._objective(unit, self._pool, SearchOptions(options.budget, seed)).search(options.proposer)

    def _save(self, name: str, files: Iterable[Path], flags: Sequence[str], plans: Mapping[str, Plan]) -> Path:
        """Write a finding's files, flags and plans into a folder of this name, and return the folder."""
        if self._pool.closed:  # what failed was killed by an interrupt
            raise PassoptError("the test was stopped")
        with attempting(f"write {self._options.folder / name}"):
            (folder := self._options.folder / name).mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "flags.txt", f"{shlex.join((*flags, self._objective.level))}\n".encode())
        for path in files:
            write_atomically(folder / path.name, read_bytes(path))
        for stem, plan in plans.items():
            plan.save(folder / f"{stem}.plan.json")
        return folder


class Trial(BaseTrial):
    """Compares one program's builds with its baseline, and reduces the plans of any that differs."""

    def __init__(self, program: SourceProgram, compiler: Compiler, pool: WatchedPool, options: TrialOptions) -> None:
        super().__init__(compiler, pool, options)
        self._program = program
        self._files = [self._objective(unit, pool) for unit in self._units(program.sources, program.flags)]
        self._expected = self._execute({}, _HASTY_MILLISECONDS if program.generated else PATIENT_MILLISECONDS)

    def run(self, seed: int) -> TrialTally:
        if not self._expected.succeeded:
            if not self._program.generated or self._expected.ending == NOT_LINKED:
                raise ToolchainError(f"the baseline of {self._program.name} fails: {str(self._expected)[:400]}")
            return TrialTally(skipped=Counter([f"the baseline: {self._expected.ending}"]))
        self._tally.programs[self._program.target] += 1
        if self._options.budget:
            self._compare("policy", 0, [self._searched(file, seed) for file in self._files])
        for number in range(self._options.random_builds):
            rng = random.Random(f"{self._program.name} {self._program.target} {seed} {number}")
            self._compare("random", number, [self._random(index, rng) for index in range(len(self._files))])
        return self._tally

    def _execute(self, changed: Mapping[int, ObjectFile], milliseconds: int = PATIENT_MILLISECONDS) -> Execution:
        objects = [changed.get(index, file.unit.baseline).content for index, file in enumerate(self._files)]
        return execute(self._program, objects, self._compiler, milliseconds)

    def _searched(self, file: Objective, seed: int) -> _PlannedObject | None:
        found = self._search(file.unit, seed)
        if found.fallback and re.search("did not compile|stage failed", found.fallback):
            self._tally.failures[cause_of(CompileFailure("search", found.fallback))] += 1
        return None if found.fallback else (found.plan, found.result)

    def _random(self, index: int, rng: random.Random) -> _PlannedObject | None:
        file = self._files[index]
        plan: Plan | None = None
        try:
            plan = file.random_plan(Sampling(rng, rng, extra_passes=self._options.extra_passes))
            return plan, file.build(plan)
        except CompileFailure as failure:
            self._tally.failures[cause := cause_of(failure)] += 1
            if plan and failure.reason != "timeout" and cause not in self._pool.reduced_causes:
                self._pool.reduced_causes.add(cause)
                plan = file.reduced(plan, lambda trial: _built(file, trial) == cause)
                self._tally.failed_plans.append(self._finding("random", "failure", cause, {index: plan}))
            return None

    def _compare(self, origin: str, number: int, found: Sequence[_PlannedObject | None]) -> None:
        if not (builds := {index: build for index, build in enumerate(found) if build}):
            return
        objects = {index: built for index, (_, built) in builds.items()}
        behaviour = self._execute(objects)
        needs_more = any(built.undefined - self._files[at].unit.baseline.undefined for at, built in objects.items())
        if behaviour.ending == NOT_LINKED and needs_more and origin == "random":
            self._tally.skipped["a random build needs a symbol that the baseline does not"] += 1  # a search refuses it
            return
        self._tally.builds[origin] += 1
        for plan, built in builds.values():
            self._tally.passes.update(passes_in(plan, list(built.functions)))
        if behaviour == self._expected:
            return
        if self._program.generated and self._unoptimised() != self._expected:
            self._tally.skipped["the baseline differs from -O0"] += 1
            return
        problem = "it prints something else" if behaviour.succeeded else behaviour.ending
        finding = self._finding(origin, f"{origin}{number}", problem, self._reduced(builds, behaviour))
        for name, seen in (("expected.txt", self._expected), ("found.txt", behaviour)):
            write_atomically(Path(finding.folder, name), str(seen).encode())
        self._tally.mismatches.append(finding)

    def _unoptimised(self) -> Execution:
        flags, sources = (*self._program.flags, "-O0"), self._program.sources
        objects = [run_compiler(self._compiler, flags, path, language_of(path))[0] for path in sources]
        return execute(self._program, objects, self._compiler)

    def _reduced(self, builds: Mapping[int, _PlannedObject], seen: Execution) -> dict[int, Plan]:
        limit = 5 * _HASTY_MILLISECONDS if self._program.generated else PATIENT_MILLISECONDS

        def differs(objects: Mapping[int, ObjectFile]) -> bool:
            behaviour = self._execute(objects, limit)
            return behaviour != self._expected and behaviour.ending in (seen.ending, self._expected.ending)

        def faulty(index: int, plan: Plan) -> bool:
            built = _built(self._files[index], plan)
            return not isinstance(built, str) and differs(objects | {index: built})

        objects = dict(fewest([(at, built) for at, (_, built) in builds.items()], lambda kept: differs(dict(kept))))
        plans = {}
        for index in objects:
            plans[index] = self._files[index].reduced(builds[index][0], partial(faulty, index))
            objects[index] = self._files[index].build(plans[index])
        return plans

    def _finding(self, origin: str, label: str, problem: str, plans: Mapping[int, Plan]) -> TrialFinding:
        program, sources = self._program, [self._program.sources[index] for index in plans]
        by_stem = {source.stem: plan for source, plan in zip(sources, plans.values(), strict=True)}
        folder = self._save(f"{program.name}-{program.target}-{label}", sources, program.flags, by_stem)
        passes = [name for plan in plans.values() for name in passes_in(plan)]
        return TrialFinding(program.name, program.target, origin, problem, passes, str(folder))
