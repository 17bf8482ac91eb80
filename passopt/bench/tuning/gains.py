"""What a user of `tune` gets, timed beside -O3 and beside -O3 with PGO and LTO, on an input that tune never saw.

Each finished program is kept and timed at once, so a run that is cut short has a table. Processes that share a folder
share the work, and each has cores of its own.
"""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct
from tqdm import tqdm

from passopt.bench.builds.trees import Tree, tree_pair
from passopt.bench.results import Journal, Report
from passopt.bench.subjects import Benchmark
from passopt.bench.tuning import NO_WORKLOAD, ON_PGO, QUARTER, RANDOM, TUNINGS
from passopt.bench.tuning.programs import OUTPUT, Program, program_names
from passopt.bench.tuning.tables import COLUMNS, PGO, PLAIN, Built, Result, Setting, gains_report
from passopt.bench.usage import cpu_seconds
from passopt.cache import cache_folder
from passopt.driver.policies import named_proposer, policy_files
from passopt.errors import LimitError, PassoptError
from passopt.storage import attempting
from passopt.tuning.confirmation import PairedTiming, paired_timing, timed_rounds
from passopt.tuning.evaluator import GENERATE, CandidateBudget, counted_run
from passopt.tuning.running import LIBRARIES, Runner
from passopt.tuning.session import open_evaluator, save_plans
from passopt.tuning.suite import UNSEEN_INPUT
from passopt.tuning.tuning import tune
from passopt.tuning.workload import chosen_names

_ROUNDS = 20
_SEED = 0
_THE_SAME = PairedTiming(1.0, (1.0, 1.0), 0)
LTO = ("-flto", "-fuse-ld=lld")


class _Timing(Struct, frozen=True):
    workload: str
    seconds: dict[str, list[float]]  # of each round, by the digest of the program


def _claimed(stack: ExitStack, path: Path) -> bool:
    """Return whether this process got the lock at `path`. It lasts as long as `stack`."""
    with attempting(f"lock {path}"), suppress(Timeout):
        stack.enter_context(FileLock(path, timeout=0))
        return True
    return False


@contextmanager
def own_cores(most: int) -> Iterator[None]:
    """Keep this thread, and all that it starts, on at most so many cores that no other such block has."""
    allowed, ours = os.sched_getaffinity(0), set[int]()
    with ExitStack() as stack:
        for core in sorted(allowed):
            if len(ours) < most and _claimed(stack, cache_folder() / "cores" / f"{core}.lock"):
                ours.add(core)
        if not ours:
            raise LimitError("other benchmarks have every core: give each of them --jobs 1")
        os.sched_setaffinity(0, ours)
        stack.callback(os.sched_setaffinity, 0, allowed)
        yield


class _Gains:
    """Builds and times what the journals lack."""

    def __init__(self, benchmark: Benchmark, methods: Sequence[str], candidates: int, policy: Path) -> None:
        self._toolchain, self._candidates, self._policy = benchmark.selection.toolchain, candidates, policy.resolve()
        self._folder = benchmark.folder.resolve() / f"tune-clang-{self._toolchain.compiler.version}"
        self._built = Journal(self._folder / "programs.jsonl", Built)
        self._timings = Journal(self._folder / "timings.jsonl", _Timing)
        self.methods = (PLAIN, PGO, *(method for method in TUNINGS if method in methods))

    @cached_property
    def _policy_digest(self) -> str:
        return hashlib.sha256(b"".join(policy_files(self._policy))).hexdigest()[:12]

    def _setting(self, name: str, method: str) -> Setting:
        if method in (PLAIN, PGO):
            return Setting(name, method)
        budget = {QUARTER: max(1, self._candidates // 4), NO_WORKLOAD: 0}.get(method, self._candidates)
        return Setting(name, method, budget, "" if method == RANDOM else self._policy_digest)

    def _found(self, name: str) -> dict[str, Built]:
        latest = {each.setting: each for each in self._built.read()}
        return {method: found for method in self.methods if (found := latest.get(self._setting(name, method)))}

    def _keep(self, executable: Path) -> str:
        """Copy a program and its shared libraries to the results, and return the digest that names their folder."""
        files = [executable, *sorted(executable.with_name(LIBRARIES).glob("*"))]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
        with attempting(f"write {self._folder / digest}"), FileLock(self._folder / "locks" / digest):
            for path in files:
                if not (kept := self._folder / digest / path.relative_to(executable.parent)).exists():
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    Path(shutil.copy(path, kept.with_name(".partial"))).replace(kept)
        return digest

    def _pgo_flags(self, program: Program, tree: Tree) -> tuple[str, ...]:
        """Train a profile on the search's input. It names static functions by their paths, so it is for this tree."""
        compiler, executable, profile = self._toolchain.compiler, tree.folder / OUTPUT, tree.folder / "own.profdata"
        tree.require(*program.command(tree, compiler, GENERATE))
        # The runs that learn the program's output would leave their counts among the files that are compared.
        runner = Runner(replace(program.workload(), check=("true",)), executable)
        profile.write_bytes(counted_run(compiler, executable, [runner], sparse=False))
        return f"-fprofile-use={profile}", *LTO

    def _tuned(self, setting: Setting, program: Program, tree: Tree, flags: Sequence[str]) -> Built:
        """Tune as the command does. A project with its own build is then built again, which replays the plans."""
        started, command = cpu_seconds(), program.command(tree, self._toolchain.compiler, flags)
        proposer = named_proposer(RANDOM if setting.method == RANDOM else self._policy, objective="speed")
        budget, maker = CandidateBudget(setting.budget), command if program.own_build else self._toolchain
        with chdir(tree.folder), open_evaluator(program.workload(flags), maker, OUTPUT) as evaluator:
            tuned = tune(evaluator, proposer, budget, _SEED)
        executable, seconds = tree.folder / OUTPUT, cpu_seconds() - started
        if not program.own_build:
            executable.write_bytes(tuned.executable)
            executable.chmod(0o755)
        elif not tuned.fallback:
            save_plans(evaluator.build, tuned.plans)
            tree.require(*command)
        digest, claimed = "" if tuned.fallback else self._keep(executable), tuned.of_result(tuned.runs).speedup
        return Built(setting, digest, tuned.fallback, claimed, budget.spent, seconds, dict(evaluator.failures))

    def _predicted(self, setting: Setting, program: Program, tree: Tree) -> Built:
        """Search each hot file as `infer --objective speed` does. The workload only says which files can matter."""
        proposer, command = (
            named_proposer(self._policy, objective="speed"),
            program.command(tree, self._toolchain.compiler),
        )
        maker = command if program.own_build else self._toolchain
        with chdir(tree.folder), open_evaluator(replace(program.workload(), holdouts=()), maker, OUTPUT) as evaluator:
            outcomes = {index: file.search(proposer) for index, file in evaluator.files.items()}
            if not (changed := {index: each.result for index, each in outcomes.items() if not each.fallback}):
                return Built(setting, "", next((each.fallback for each in outcomes.values()), "no file may change"))
            parts = enumerate(evaluator.build.parts)
            with evaluator.build.linked(
                [replace(p, object=changed[at]) if at in changed else p for at, p in parts]
            ) as new:
                return Built(setting, self._keep(new.executable))

    def build(self, name: str, method: str) -> None:
        """Build and keep one program, unless it is there or another process is at it."""
        with ExitStack() as stack:
            if not _claimed(stack, self._folder / "locks" / f"{name}-{method}") or method in self._found(name):
                return
            program, setting = Program(name), self._setting(name, method)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passopt-")))
            launched = tree_pair(scratch, name, self._toolchain)[1]
            plain = replace(launched, launcher=())
            flags = self._pgo_flags(program, plain) if method in (PGO, ON_PGO) else ()
            if method == NO_WORKLOAD:
                self._built.append(self._predicted(setting, program, launched))
            elif method in TUNINGS:
                self._built.append(self._tuned(setting, program, launched, flags))
            else:
                plain.require(*program.command(plain, self._toolchain.compiler, flags))
                self._built.append(Built(setting, self._keep(plain.folder / OUTPUT)))

    def _pairs(self, name: str) -> dict[str, tuple[str, str]]:
        """Return the two programs of each column that has both. Where tune kept its baseline, that is its program."""
        digests = {method: each.digest for method, each in self._found(name).items()}
        digests = {key: each or digests.get(PGO if key == ON_PGO else PLAIN, "") for key, each in digests.items()}
        pairs = {column: (digests.get(ours, ""), digests.get(theirs, "")) for column, (ours, theirs) in COLUMNS.items()}
        return {column: pair for column, pair in pairs.items() if all(pair)}

    def result(self, name: str) -> Result:
        """Return what there is of a workload. A speed-up is from the first rounds that had both of its programs."""
        timings, speedups = [each.seconds for each in self._timings.read(workload=name)], {}
        for column, (ours, theirs) in self._pairs(name).items():
            if ours == theirs:
                speedups[column] = _THE_SAME
            elif seconds := next((each for each in timings if ours in each and theirs in each), None):
                speedups[column] = paired_timing(seconds[theirs], seconds[ours])
        return Result(name, self._found(name), speedups)

    def time(self, name: str) -> None:
        """Time the programs of each column that is built and not yet timed."""
        with attempting(f"write {self._folder}"), FileLock(self._folder / "locks" / name):
            timed = self.result(name).speedups
            if digests := sorted(
                {each for key, pair in self._pairs(name).items() if key not in timed for each in pair}
            ):
                program, executables = Program(name), [self._folder / each / OUTPUT.name for each in digests]
                runner = Runner(program.workload().running(program.run(UNSEEN_INPUT)), executables[0])
                seconds = timed_rounds(runner, executables, True, _ROUNDS)
                self._timings.append(_Timing(name, dict(zip(digests, seconds, strict=True))))


def tune_report(
    benchmark: Benchmark, names: Sequence[str], methods: Sequence[str], candidates: int, policy: Path
) -> Report | None:
    """Measure the workloads of these `names`, or all of the split, and report all that the folder has."""
    gains, split = _Gains(benchmark, methods, candidates, policy), benchmark.selection.split
    wanted = chosen_names(known := program_names(split), names or None, split)
    if benchmark.measuring:
        with own_cores(benchmark.jobs):
            for method, name in tqdm(list(product(gains.methods, wanted)), unit=" programs", disable=None, leave=False):
                try:
                    gains.build(name, method)
                    gains.time(name)
                except PassoptError as error:  # the others take long, and must not be lost
                    warnings.warn(f"{name} has no result for {method}: {error}", stacklevel=1)
    results = [result for result in map(gains.result, known) if result.speedups]
    return gains_report(results) if results else None
