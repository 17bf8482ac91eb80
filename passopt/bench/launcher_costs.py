"""What the launcher costs, each figure beside plain clang's from the same run."""

import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median

from passopt.bench.builds.programs import corpus_root, zopfli_root
from passopt.bench.builds.trees import Tree, tree_pair
from passopt.bench.results import markdown_table
from passopt.compiler.toolchain import Toolchain
from passopt.errors import InputError, ToolchainError
from passopt.search.budget import EFFORTS

_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float  # of all processes that it started


@dataclass(frozen=True)
class FileCosts:
    name: str
    plain: Timing
    cached: Timing
    replay: Timing  # with an empty cache, as in CI
    same_bytes: bool  # from the search, the cache and the replay


@dataclass(frozen=True)
class ThreadLoad:
    """How many of a build's threads were running or waiting for a core, over samples taken while it ran."""

    most: int
    mean: float


@dataclass(frozen=True)
class LauncherCosts:
    """What the launcher adds to calls that it passes through, answers from its cache or replays, and to the load."""

    python_start_seconds: float  # of CPU, like the next
    pass_through_seconds: float  # added to a call of the compiler
    pass_through_ratio: float
    files: tuple[FileCosts, ...]
    cached_ratio: float  # wall-clock time of cached calls over plain ones, all files together
    replay_ratio: float  # the same for the CPU time of replays
    jobs: int
    plain_load: ThreadLoad
    load: ThreadLoad


@dataclass(frozen=True)
class LauncherRecord:
    effort: str
    costs: LauncherCosts


def effort_names(budgets: Sequence[int]) -> list[str]:
    names = {budget: name for name, budget in EFFORTS.items()}
    if not names.keys() >= {*budgets}:
        raise InputError(f"launcher takes only these efforts: {', '.join(EFFORTS)}")
    return [names[budget] for budget in budgets]


def _timed(work: Callable[[], object]) -> Timing:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, spent = time.perf_counter(), cpu()
    work()
    return Timing(time.perf_counter() - start, cpu() - spent)


def _medians(commands: Sequence[tuple[Tree, Sequence[str]]], repeats: int) -> list[Timing]:
    """Return each command's median times. They take turns, so that a change in load falls on all alike."""
    rounds = [[_timed(partial(tree.require, *command)) for tree, command in commands] for _ in range(repeats)]
    return [
        Timing(median(each.seconds for each in column), median(each.cpu_seconds for each in column))
        for column in zip(*rounds, strict=True)
    ]


def _file_costs(source: Path, tree: Tree, repeats: int) -> FileCosts:
    def variant(output: str, **variables: str) -> tuple[Tree, Sequence[str]]:
        changed = replace(tree, folder=tree.folder / output, environment={**tree.environment, **variables})
        return changed, (*tree.launcher, *command)

    command = (tree.cc, "-Oz", "-DNDEBUG", "-MD", "-c", str(source), "-o", "out.o")
    plans = {"PASSOPT_PLANS_DIR": str(tree.folder / "plans")}
    searched, launched = variant("searched", PASSOPT_PLANS="record", **plans)
    searched.require(*launched)
    replays = [
        variant("replayed", PASSOPT_PLANS="replay", PASSOPT_CACHE_DIR=str(tree.folder / f"{source.name}{n}"), **plans)
        for n in range(repeats)
    ]
    replay_times = [_timed(partial(each.require, *words)) for each, words in replays]
    plain, cached = _medians([(tree, command), variant("cached")], repeats)
    objects = {(tree.folder / name / "out.o").read_bytes() for name in ("searched", "cached", "replayed")}
    replay = Timing(median(each.seconds for each in replay_times), median(each.cpu_seconds for each in replay_times))
    return FileCosts(source.name, plain, cached, replay, len(objects) == 1)


def _runnable_threads(session: int) -> int:
    runnable = 0
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has just ended
            if os.getsid(int(process)) == session:
                states = (path.read_bytes().rpartition(b") ")[2] for path in Path("/proc", process).glob("task/*/stat"))
                runnable += sum(state.startswith(b"R") for state in states)
    return runnable


def _load(tree: Tree, jobs: int) -> ThreadLoad:
    shutil.copytree(zopfli_root(), tree.folder)
    command = ("make", f"-j{jobs}", f"CC={shlex.join((*tree.launcher, tree.cc))}", "CFLAGS=-Oz -DNDEBUG", "libzopfli")
    samples, quiet = [], subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=tree.folder, env=tree.environment, stdout=quiet, stderr=quiet, start_new_session=True
    ) as make:
        while make.poll() is None:
            samples.append(_runnable_threads(make.pid))
            time.sleep(_SAMPLE_SECONDS)
    if make.returncode:
        raise ToolchainError(f"make failed in {tree.folder.name}")
    return ThreadLoad(max(samples), mean(samples))


def measure_launcher(toolchain: Toolchain, effort: str, jobs: int, repeats: int = 5) -> LauncherCosts:
    """Measure the launcher. Searches at `effort` fill its cache, record its plans and load the cores."""
    sources = (
        zopfli_root() / "src/zopfli/deflate.c",
        corpus_root("double-conversion") / "string-to-double.cc",
        corpus_root("littlefs") / "lfs.c",
    )
    with tempfile.TemporaryDirectory(prefix="passopt-launcher-") as scratch:
        _, tree = tree_pair(Path(scratch), "calls", toolchain, PASSOPT_EFFORT=effort)
        Path(scratch, "empty.c").touch()
        passed = (tree.cc, "-O2", "-c", f"{scratch}/empty.c")
        commands = ((sys.executable, "-c", "pass"), passed, (*tree.launcher, *passed))
        python, plain, launched = (t.cpu_seconds for t in _medians([(tree, each) for each in commands], 4 * repeats))
        files = tuple(_file_costs(source, tree, repeats) for source in sources)
        plain_load, load = (
            _load(each, jobs) for each in tree_pair(Path(scratch), "load", toolchain, PASSOPT_EFFORT=effort)
        )
    return LauncherCosts(
        python_start_seconds=python,
        pass_through_seconds=launched - plain,
        pass_through_ratio=(launched - plain) / python,
        files=files,
        cached_ratio=sum(file.cached.seconds for file in files) / sum(file.plain.seconds for file in files),
        replay_ratio=sum(file.replay.cpu_seconds for file in files) / sum(file.plain.cpu_seconds for file in files),
        jobs=jobs,
        plain_load=plain_load,
        load=load,
    )


def launcher_table(record: LauncherRecord) -> str:
    costs = record.costs
    rows = [
        ("CPU added to a call that is passed through", f"{costs.pass_through_seconds * 1e3:.0f} ms"),
        ("the same, in bare starts of Python", f"{costs.pass_through_ratio:.2f}"),
        ("wall-clock time of a cached call, in plain ones", f"{costs.cached_ratio:.2f}"),
        ("CPU time of a replay, in plain calls", f"{costs.replay_ratio:.2f}"),
        ("same bytes from search, cache and replay", "yes" if all(file.same_bytes for file in costs.files) else "NO"),
        *(
            (f"runnable threads under make -j{costs.jobs}, {name}", f"mean {load.mean:.1f}, most {load.most}")
            for name, load in (("plain", costs.plain_load), ("with the launcher", costs.load))
        ),
    ]
    return markdown_table((f"at effort {record.effort}", "measured"), rows)
