"""What the launcher costs, each figure beside plain clang's from the same run."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median

from passopt.bench.build_projects import LITTLEFS_ROOT, Tree, conversion_root, zopfli_command, zopfli_root
from passopt.bench.build_trees import Timing, timed, tree_pair
from passopt.engines.pool import available_cores
from passopt.errors import ToolchainError

_SAMPLE_SECONDS = 0.02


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


def _medians(commands: Sequence[tuple[Tree, Sequence[str]]], repeats: int) -> list[Timing]:
    """Return each command's median times. They take turns, so that a change in load falls on all alike."""
    rounds = [[timed(partial(tree.require, *command)) for tree, command in commands] for _ in range(repeats)]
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
        for n in range(repeats + 1)
    ]
    replay_times = [timed(partial(each.require, *words)) for each, words in replays][1:]  # the first compiles bytecode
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


def _load(tree: Tree) -> ThreadLoad:
    samples, command, quiet = [], zopfli_command(tree), subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=tree.folder, env=tree.environment, stdout=quiet, stderr=quiet, start_new_session=True
    ) as make:
        while make.poll() is None:
            samples.append(_runnable_threads(make.pid))
            time.sleep(_SAMPLE_SECONDS)
    if make.returncode:
        raise ToolchainError(f"make failed in {tree.folder.name}")
    return ThreadLoad(max(samples), mean(samples))


def measure_launcher(effort: str = "fast", repeats: int = 5, jobs: int | None = None) -> LauncherCosts:
    """Measure the launcher. Searches at `effort` fill its cache, record its plans and load the cores."""
    sources = (
        zopfli_root() / "src/zopfli/deflate.c",
        conversion_root() / "double-conversion/string-to-double.cc",
        LITTLEFS_ROOT() / "lfs.c",
    )
    jobs = jobs or available_cores()
    with tempfile.TemporaryDirectory(prefix="passopt-launcher-") as scratch:
        _, tree = tree_pair(Path(scratch), "calls", jobs, PASSOPT_EFFORT=effort)
        Path(scratch, "empty.c").touch()
        passed = (tree.cc, "-O2", "-c", f"{scratch}/empty.c")
        commands = ((sys.executable, "-c", "pass"), passed, (*tree.launcher, *passed))
        python, plain, launched = (t.cpu_seconds for t in _medians([(tree, each) for each in commands], 4 * repeats))
        files = tuple(_file_costs(source, tree, repeats) for source in sources)
        plain_load, load = map(_load, tree_pair(Path(scratch), "load", jobs, PASSOPT_EFFORT=effort))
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
