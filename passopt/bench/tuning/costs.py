"""What a candidate of `tune --build` costs, beside the compiler's own time for the same compiles, link and runs."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median

import psutil
from msgspec import Struct

from passopt.bench.builds.trees import Tree, tree_pair
from passopt.bench.infer_costs import generated_source
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.bench.tuning.gains import LTO, own_cores
from passopt.bench.tuning.programs import Program
from passopt.bench.usage import cpu_seconds
from passopt.compiler.toolchain import Toolchain
from passopt.driver.policies import named_proposer
from passopt.errors import InputError
from passopt.policy.proposers import Proposer
from passopt.tuning.evaluator import CandidateBudget, ProgramEvaluator
from passopt.tuning.session import open_evaluator
from passopt.tuning.suite import builtin_names
from passopt.tuning.tuning import tune
from passopt.tuning.workload import Workload, chosen_names

_DEFAULT_WORKLOAD = "libyaml"
_SIZES = (0, 200)  # files, where the workload's own are fewer
_COLD_FUNCTIONS = 1  # in each generated file
_REPEATS = 3
_LEGEND = (
    "CPU milliseconds for each candidate of a search, beside the compiler's own for the files that it changed, one "
    "link and the runs that the search made. With LTO no file changes, and the link generates all the code."
)


class CandidateCost(Struct, frozen=True):
    """CPU seconds for each candidate: tune's, and the compiler's and the program's for the same work."""

    workload: str
    files: int
    lto: bool
    budget: int
    tune: float
    compiles: float
    link: float
    runs: float

    @property
    def ratio(self) -> float:
        return self.tune / (self.compiles + self.link + self.runs)


class _Project:
    """A workload with cold files added, and its Makefile. All but one file go into a static library."""

    def __init__(self, workload: Workload, files: int, flags: Sequence[str], tree: Tree) -> None:
        self._tree, self._flags = replace(tree, launcher=()), ("-O3", *workload.flags, *flags)
        tree.folder.mkdir(parents=True)
        names = [f"cold{number}" for number in range(files - len(workload.sources) - 1)]
        for seed, name in enumerate(names):
            source = generated_source(_COLD_FUNCTIONS, seed).replace("static ", "").replace("step", f"{name}_")
            (tree.folder / f"{name}.c").write_text(source)
        tops = [f"{name}_{_COLD_FUNCTIONS - 1}" for name in names]
        (tree.folder / "table.c").write_text(
            "typedef unsigned Step(unsigned *, unsigned);\n"
            + "".join(f"Step {top};\n" for top in tops)
            + f"__attribute__((used)) Step *steps[] = {{{', '.join([*tops, '0'])}}};\n"
            "unsigned report(unsigned *data, unsigned at) { return steps[0](data, at); }\n"
        )
        sources = [Path("table.c"), *workload.sources, *(Path(f"{name}.c") for name in names)]
        objects = [f"{number}.o" for number in range(len(sources))]
        self.files = len(sources)
        libraries = ["-lstdc++"] * any(source.suffix == ".cpp" for source in sources)
        self._link = (tree.cc, *self._flags, objects[0], "liball.a", *libraries, "-lm", "-o")
        steps = [
            *((*tree.launcher, *self._compile(source), name) for source, name in zip(sources, objects, strict=True)),
            ("ar", "rcs", "liball.a", *objects[1:]),
            (*tree.launcher, *self._link, "program"),
        ]
        (tree.folder / "Makefile").write_text("program:\n" + "".join(f"\t{shlex.join(each)}\n" for each in steps))

    def _compile(self, source: Path) -> tuple[str, ...]:
        return self._tree.cc, *self._flags, "-c", str(source), "-o"

    def seconds(self, *command: str) -> float:
        taken = []
        for _ in range(_REPEATS):
            started = cpu_seconds()
            self._tree.require(*command)
            taken.append(cpu_seconds() - started)
        return median(taken)

    def compile_seconds(self, source: Path) -> float:
        return self.seconds(*self._compile(source), "again.o")

    def link_seconds(self) -> float:
        return self.seconds(*self._link, "again")


@dataclass(frozen=True)
class _Work:
    """What a search has done so far."""

    seconds: float
    runs: int
    rebuilt: Counter[int]


class _Spent(Exception):
    """The search has come to its last candidate. What follows is the confirmation, which is no candidate's cost."""


def _search(evaluator: ProgramEvaluator, proposer: Proposer, candidates: int) -> list[_Work]:
    """Return the work that was done by the time of each candidate."""
    marks = []

    def mark(spent: int) -> None:
        seconds = cpu_seconds(child.pid for child in psutil.Process().children())
        marks.append(_Work(seconds, evaluator.runner.runs, evaluator.rebuilt.copy()))
        if spent > candidates:
            raise _Spent

    with suppress(_Spent):
        tune(evaluator, proposer, CandidateBudget(candidates + 1, progress=mark), 0)
    if len(marks) < 2:
        raise InputError(f"tune finds nothing to change in {evaluator.workload.name}")
    return marks


def _measure(name: str, files: int, lto: bool, candidates: int, toolchain: Toolchain, policy: Path) -> CandidateCost:
    workload = replace(Program(name).workload(), holdouts=())
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        tree = tree_pair(Path(scratch), name, toolchain)[1]
        project = _Project(workload, files, LTO if lto else (), tree)
        workload = replace(workload, folder=tree.folder)  # each run gets a copy of it, as a user's does
        with chdir(tree.folder), open_evaluator(workload, ("make", "-B"), Path("program")) as evaluator:
            first, *_, last = marks = _search(evaluator, named_proposer(policy, objective="speed"), candidates)
        count, rebuilt = len(marks) - 1, {} if lto else last.rebuilt - first.rebuilt
        compiles = sum(times * project.compile_seconds(evaluator.build.sources[at]) for at, times in rebuilt.items())
        runs = (last.runs - first.runs) * project.seconds("./program", *workload.run[1:])
        spent, link = last.seconds - first.seconds, project.link_seconds()
    return CandidateCost(name, project.files, lto, candidates, spent / count, compiles / count, link, runs / count)


def costs_report(benchmark: Benchmark, names: Sequence[str], candidates: int, policy: Path) -> Report | None:
    """Measure each workload as a small project and as a large one, with and without LTO."""
    toolchain = benchmark.selection.toolchain
    journal = Journal(benchmark.folder / f"tune-costs-clang-{toolchain.compiler.version}.jsonl", CandidateCost)
    if benchmark.measuring:
        wanted = chosen_names(builtin_names("development"), names or [_DEFAULT_WORKLOAD], "development")
        with own_cores(benchmark.jobs):
            for name, lto in product(wanted, (False, True)):
                for files in _SIZES[len(journal.read(workload=name, lto=lto, budget=candidates)) :]:
                    journal.append(_measure(name, files, lto, candidates, toolchain, policy.resolve()))
    rows = [
        (
            *(each.workload, each.files, "yes" if each.lto else "no"),
            *(f"{1000 * seconds:.0f}" for seconds in (each.compiles, each.link, each.runs, each.tune)),
            f"{each.ratio:.2f}",
        )
        for each in journal.read(budget=candidates)
    ]
    table = markdown_table(("workload", "files", "LTO", "compiles", "link", "runs", "tune", "ratio"), rows)
    return Report(f"{table}\n\n{_LEGEND}", journal.read(budget=candidates)) if rows else None
