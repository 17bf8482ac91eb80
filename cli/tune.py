"""`passopt tune`: a faster program for one workload, with its gain confirmed at 95%."""

import os
import time
import warnings
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from colorama import Fore

from cli.options import add_options, counted
from cli.output import paint, print_json, print_table, printable, progress_bar
from passopt.compiler.flags import level_of
from passopt.compiler.toolchain import find_toolchain
from passopt.driver.policies import load_proposer
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError
from passopt.launcher.calls import speed_plan_path
from passopt.objects.demangle import demangle
from passopt.objects.object_file import read_contents
from passopt.policy.actions import default_actions
from passopt.policy.network import shipped_policy
from passopt.policy.proposers import RandomProposer
from passopt.storage import check_destinations, write_atomically
from passopt.tuning.evaluator import DEFAULT_CANDIDATES, MOST_CANDIDATES, CandidateBudget, ProgramEvaluator
from passopt.tuning.profilers import PROFILERS, open_profiler
from passopt.tuning.program import compile_flags
from passopt.tuning.scratch import named_paths
from passopt.tuning.tuning import Tuned, tune
from passopt.tuning.workload import Workload, load_workloads, parse_command

_SHORTEST_RUN = 0.05  # seconds


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "passopt tune SOURCE... --run 'CMD {exe}' [options] [-- COMPILER FLAGS]"
    parser.epilog = "Words after -- go to the compiler and the linker. The baseline is -O3, unless they name -O2."
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SOURCE", help="the C and C++ files, or one workload's .toml")
    add("--run", dest="run_command", metavar="'CMD {exe}'", help="the workload: {exe} stands for the program")
    add("--check", metavar="'CMD'", help="reads a run's output and exits 0 if it is right (default: equal to -O3's)")
    add("--writes", action="append", default=[], metavar="FILE", help="a file outside the run's folder to compare too")
    add("-o", "--output", type=Path, metavar="EXE", help="the program (default: the first source's name)")
    candidates = counted(1, MOST_CANDIDATES)
    add("--budget", type=candidates, default=DEFAULT_CANDIDATES, metavar="N", help="how many candidates to build")
    add("--policy", metavar="DIR|random", help="a speed policy or training run (default: the shipped policy)")
    add("--profiler", type=str.lower, choices=PROFILERS, default="wall", help="what guides the search (default: wall)")
    add("--no-branch-counts", action="store_true", help="do not let the passes know which way the branches go")
    add("--no-secrets", action="store_true", help="the code holds no secrets, so it may branch where -O3 does not")
    add_options(parser, "--seed", "--cc", "--json")


def _workload(arguments: Namespace) -> Workload:
    first, *others = sources = tuple(dict.fromkeys(arguments.sources))
    if first.suffix.lower() == ".toml":
        if others or arguments.run_command or arguments.check or arguments.writes or arguments.flags:
            arguments.usage_error("a workload's file names its own sources, flags and commands")
        if len(workloads := load_workloads(first)) != 1:
            raise InputError(f"{first} has {len(workloads)} workloads, and tune takes one")
        return workloads[0]
    if arguments.run_command is None:
        arguments.usage_error("the following arguments are required: --run")
    try:
        run = parse_command(arguments.run_command, "--run")
        check = () if arguments.check is None else parse_command(arguments.check, "--check", needs_executable=False)
    except InputError as error:
        arguments.usage_error(str(error))
    return Workload(
        name=first.stem,
        sources=sources,
        run=run,
        flags=tuple(arguments.flags),
        check=check,
        outputs=tuple(arguments.writes),
        folder=Path.cwd(),
    )


def _check_default_output(path: Path) -> None:
    """Refuse to replace anything but a compiled program under a name that the user did not choose."""
    if not os.path.lexists(path):
        return
    with suppress(OSError, InputError):
        executable = path.is_file() and not path.is_symlink() and os.access(path, os.X_OK)
        if executable and read_contents(path.read_bytes()).is_linked:
            return
    raise InputError(f"will not replace {path}, which is not a compiled program: name the output with -o")


def _save_plans(workload: Workload, tuned: Tuned) -> list[str]:
    saved = []
    for source in workload.sources:
        path = Path(speed_plan_path(source))
        if source not in tuned.plans:
            if path.exists():  # it may serve another program
                warnings.warn(f"{path} is from an earlier tuning, and passopt cc still replays it", stacklevel=1)
            continue
        try:
            path.parent.mkdir(exist_ok=True)
            tuned.plans[source].save(path)
            saved.append(str(path))
        except (OSError, PassoptError) as error:
            warnings.warn(f"the plan of {source} was not saved: {error}", stacklevel=1)
    return saved


def _print(tuned: Tuned, level: str, output: Path, plans: list[str]) -> None:
    rows = [(printable(demangle(f.name), 60), f"{f.share:.0%}", f.summary) for f in tuned.functions]
    if rows:
        print_table(("function", "share", "passes"), rows, ("left", "right", "left"))
    if timing := tuned.timing:
        low, high = timing.interval
        print(f"{timing.speedup:.3f}x the speed of {level}: 95% interval {low:.3f} to {high:.3f}, {timing.pairs} pairs")
    verdict = f"kept {level}: {tuned.fallback}" if tuned.fallback else "faster"
    print(f"{printable(output)}: {paint(verdict, Fore.YELLOW if tuned.fallback else Fore.GREEN)}")
    for path in plans:
        print(f"plan: {printable(os.path.relpath(path))}")


def run(arguments: Namespace) -> int:
    workload, started = _workload(arguments), time.monotonic()
    level, output = str(level_of(compile_flags(workload))), arguments.output or Path(workload.name)
    named = named_paths((*workload.run, *workload.check, *workload.outputs), workload.folder or Path())
    check_destinations([output], [*workload.sources, *arguments.sources, *filter(os.path.isfile, named)])
    if not arguments.output:
        _check_default_output(output)
    proposer = (
        RandomProposer(default_actions("speed"))
        if arguments.policy == "random"
        else load_proposer(Path(arguments.policy or shipped_policy("speed")), False, "speed")
    )
    toolchain = find_toolchain(arguments.cc)
    profiler = open_profiler(arguments.profiler, toolchain.compiler)
    with (
        EnginePool(toolchain.library) as pool,
        ProgramEvaluator(workload, toolchain.compiler, pool, profiler, arguments.no_secrets) as evaluator,
        progress_bar("candidates", arguments.budget) as bar,
    ):
        if evaluator.runner.baseline_seconds < _SHORTEST_RUN and not profiler.short:
            warnings.warn("the run is too short to time well: give it 0.3 s of work or more", stacklevel=1)
        budget = CandidateBudget(arguments.budget, progress=lambda _: bar.update())
        tuned = tune(evaluator, proposer, budget, arguments.seed, not arguments.no_branch_counts)
    if wrong := evaluator.failures["wrong output"] + evaluator.failures["crash"]:
        warnings.warn(
            f"{wrong} candidates crashed or gave other output, and were dropped: check for undefined behaviour",
            stacklevel=1,
        )
    if not arguments.output:  # minutes have passed
        _check_default_output(output)
    write_atomically(output, tuned.executable)
    if output.is_file():  # whoever may read it may run it
        output.chmod((mode := output.stat().st_mode) | (mode & 0o444) >> 2)
    plans = _save_plans(workload, tuned)
    if not arguments.json:
        _print(tuned, level, output, plans)
        return 0
    print_json(
        {
            "speedup": tuned.speedup,
            "interval": tuned.interval,
            "fallback": tuned.fallback,
            "best_candidate": tuned.timing and asdict(tuned.timing),
            "candidates": budget.spent,
            "failures": evaluator.failures,
            "seconds": time.monotonic() - started,
            "output": str(output),
            "plans": plans,
            "functions": [asdict(function) for function in tuned.functions],
        }
    )
    return 0
