"""`passopt noise`: measure how much each workload's cost varies on this machine."""

import argparse
from pathlib import Path

import msgspec

from cli.options import add_options, counted
from cli.output import print_json, print_table, printable, progress_bar
from passopt.compiler.toolchain import find_toolchain
from passopt.corpus.projects import SPLITS
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.tuning import noise
from passopt.tuning.evaluator import ProgramEvaluator
from passopt.tuning.profilers import PROFILERS, open_profiler
from passopt.tuning.suite import builtin_workloads, for_training
from passopt.tuning.workload import Workload, chosen_names, load_workload_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", type=Path, action="append", metavar="FILE", help="a TOML file (default: the built-in workloads)")
    add("--split", type=str.lower, choices=SPLITS, help="only the workloads of this split")
    add("--only", action="append", metavar="NAME", help="only this workload; may be repeated")
    add("--profiler", type=str.lower, choices=list(PROFILERS), default="wall", help="what measures (default: wall)")
    runs = counted(noise.FEWEST_RUNS, noise.MOST_RUNS)
    add("--runs", type=runs, default=noise.DEFAULT_RUNS, metavar="N", help="pairs of runs (default: %(default)s)")
    add("-o", "--output", type=Path, metavar="FILE", help="the table to add to (default: one in the cache folder)")
    add_options(parser, "--cc", "--json")


def _chosen(arguments: argparse.Namespace) -> list[Workload]:
    if not arguments.workloads:
        return list(map(for_training, builtin_workloads(arguments.split, arguments.only)))
    declared = load_workload_files(arguments.workloads)
    by_name = {workload.name.lower(): workload for workload in declared if arguments.split in (None, workload.split)}
    if not (names := chosen_names(list(by_name), arguments.only, arguments.split or "declared")):
        raise InputError(f"no declared workload is in the {arguments.split} split")
    return [by_name[name] for name in names]


def _table_so_far(profiler: str, path: Path | None) -> noise.NoiseTable:
    """Return the table to add to. Reading it first finds a wrong path early, and never replaces another file."""
    if path is None or (path.is_file() and path.stat().st_size):
        return noise.load_noise(profiler, path)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    return noise.NoiseTable(machine=noise.this_machine(), profiler=profiler)


def _figure(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 or not cost else f"{cost:.4f}"


def run(arguments: argparse.Namespace) -> int:
    table = _table_so_far(arguments.profiler, arguments.output)
    toolchain = find_toolchain(arguments.cc)
    profiler = open_profiler(arguments.profiler, toolchain.compiler)
    workloads, measured = _chosen(arguments), []
    with EnginePool(toolchain.library) as pool, progress_bar("workloads", len(workloads)) as bar:
        for workload in workloads:
            with ProgramEvaluator(workload, toolchain.compiler, pool, profiler) as evaluator:
                measured.append(noise.measure_noise(evaluator, arguments.runs))
            path = noise.save_noise(table.updated(measured), arguments.output)  # a stopped run keeps what it has
            bar.update()
    if arguments.json:
        print_json(msgspec.to_builtins(table) | {"workloads": msgspec.to_builtins(measured), "path": str(path)})
        return 0
    rows = [
        (printable(entry.name, 60), _figure(entry.mean), _figure(entry.sigma), f"{entry.sigma / (entry.mean or 1):.1%}")
        for entry in measured
    ]
    print_table(("workload", "mean", "sigma", "sigma / mean"), rows, ("left", "right", "right", "right"))
    print(f"\n{arguments.runs} pairs of runs each with the {profiler.name} profiler, stored in {printable(path)}")
    return 0
