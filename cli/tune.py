"""`passopt tune`: a faster program for one workload, with its gain confirmed at 95%."""

import os
import time
import warnings
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

from colorama import Fore

from cli.options import add_options, counted
from cli.output import paint, print_json, print_table, printable, progress_bar
from passopt.compiler.flags import level_of
from passopt.compiler.toolchain import find_toolchain
from passopt.driver.policies import named_proposer
from passopt.errors import InputError
from passopt.objects.demangle import demangle
from passopt.objects.object_file import read_contents
from passopt.storage import check_destinations, write_atomically
from passopt.tuning.confirmation import PairedTiming
from passopt.tuning.evaluator import DEFAULT_CANDIDATES, MOST_CANDIDATES, CandidateBudget, ProgramEvaluator, total
from passopt.tuning.profilers import PROFILERS
from passopt.tuning.program import ELSEWHERE, compile_flags, has_lto
from passopt.tuning.scratch import named_paths
from passopt.tuning.session import open_evaluator, save_plans
from passopt.tuning.tuning import Tuned, tune
from passopt.tuning.workload import MAX_RUNS, Command, Workload, load_workloads, parse_command

_SHORTEST_RUN = 0.05  # seconds
_MOST_ELSEWHERE = 0.25  # of a run


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "passopt tune SOURCE... --run 'CMD {exe}' [options] [-- COMPILER FLAGS]\n"
        "       passopt tune --build 'CMD' --exe PATH --run 'CMD {exe}' [options]"
    )
    parser.epilog = "Words after -- go to the compiler and the linker. The baseline is -O3, unless they name -O2."
    add = parser.add_argument
    add("sources", nargs="*", type=Path, metavar="SOURCE", help="the C and C++ files, or one workload's .toml")
    add("--build", metavar="'CMD'", help="in place of sources: rebuilds everything through passopt cc, as make -B does")
    add("--exe", type=Path, metavar="PATH", help="the program that --build links")
    add_run = partial(add, action="append", default=[], metavar="'CMD {exe}'")
    add_run("--run", dest="runs", help="the workload: {exe} stands for the program. Repeat it for more inputs")
    add_run("--holdout", dest="holdouts", help="a run that is timed only at the end, and must not be slower")
    add("--check", metavar="'CMD'", help="reads a run's output and exits 0 if it is right (default: equal to -O3's)")
    add("--writes", action="append", default=[], metavar="FILE", help="a file outside the run's folder to compare too")
    add("-o", "--output", type=Path, metavar="EXE", help="the program (default: the first source's name)")
    candidates = counted(1, MOST_CANDIDATES)
    add("--budget", type=candidates, default=DEFAULT_CANDIDATES, metavar="N", help="how many candidates to build")
    add("--policy", metavar="DIR|random|fixed", help="a speed policy or training run (default: shipped)")
    add("--profiler", type=str.lower, choices=PROFILERS, default="wall", help="what guides the search (default: wall)")
    add("--no-branch-counts", action="store_true", help="do not let the passes know which way the branches go")
    add("--no-secrets", action="store_true", help="the code holds no secrets, so it may branch where -O3 does not")
    add_options(parser, "--seed", "--cc", "--json")


def _build_command(arguments: Namespace) -> Command:
    """Return the words of `--build`, or none if the arguments name sources."""
    if arguments.build is None and arguments.exe is None:
        if not arguments.sources:
            arguments.usage_error("name the sources, or give --build and --exe")
        return ()
    if arguments.build is None or arguments.exe is None:
        arguments.usage_error("--build and --exe go together")
    if arguments.sources or arguments.flags or arguments.output or arguments.cc:
        arguments.usage_error("with --build, the build names the sources, the compiler, its flags and the output")
    try:
        return parse_command(arguments.build, "--build", needs_executable=False)
    except InputError as error:
        arguments.usage_error(str(error))
        raise


def _workload(arguments: Namespace) -> Workload:
    sources = tuple(dict.fromkeys(arguments.sources))
    first, *others = sources or [arguments.exe]
    if sources and first.suffix.lower() == ".toml":
        if others or arguments.runs or arguments.holdouts or arguments.check or arguments.writes or arguments.flags:
            arguments.usage_error("a workload's file names its own sources, flags and commands")
        if len(workloads := load_workloads(first)) != 1:
            raise InputError(f"{first} has {len(workloads)} workloads, and tune takes one")
        return workloads[0]
    if not arguments.runs:
        arguments.usage_error("the following arguments are required: --run")
    try:
        runs = list(dict.fromkeys(parse_command(text, "--run") for text in arguments.runs))
        holdouts = tuple(dict.fromkeys(parse_command(text, "--holdout") for text in arguments.holdouts))
        check = () if arguments.check is None else parse_command(arguments.check, "--check", needs_executable=False)
    except InputError as error:
        arguments.usage_error(str(error))
    if len(runs) + len(holdouts) > MAX_RUNS:
        arguments.usage_error(f"there are more runs and holdouts than the limit of {MAX_RUNS}")
    if not set(runs).isdisjoint(holdouts):
        arguments.usage_error("a --holdout must differ from every --run")
    return Workload(
        name=first.stem if sources else first.name,
        sources=sources,
        run=runs[0],
        more_runs=tuple(runs[1:]),
        holdouts=holdouts,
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


def _timings(tuned: Tuned) -> list[tuple[str, bool, PairedTiming]]:
    """Return each run's command, whether it is a holdout, and the best candidate's timing on it."""
    groups = ((tuned.runs, False), (tuned.holdouts, True))
    return [(command, held, each) for group, held in groups if group for command, each in group.each.items()]


def _in_words(timing: PairedTiming, level: str) -> str:
    low, high = timing.interval
    return f"{timing.speedup:.3f}x the speed of {level}: 95% interval {low:.3f} to {high:.3f}, {timing.pairs} pairs"


def _print(tuned: Tuned, level: str, output: Path, plans: list[str]) -> None:
    rows = [(printable(demangle(f.name), 60), f"{f.share:.0%}", f.summary) for f in tuned.functions]
    if rows:
        print_table(("function", "share", "passes"), rows, ("left", "right", "left"))
    timings = _timings(tuned)
    for command, held, timing in timings if len(timings) > 1 else ():
        print(f"{'holdout' if held else 'run'} {printable(command, 60)}: {_in_words(timing, level)}")
    if tuned.runs:
        print(_in_words(tuned.runs.overall, level))
    verdict = f"kept {level}: {tuned.fallback}" if tuned.fallback else "faster"
    verdict += " once you build it all again" * (not tuned.fallback and not tuned.executable)
    print(f"{printable(output)}: {paint(verdict, Fore.YELLOW if tuned.fallback else Fore.GREEN)}")
    for path in plans:
        print(f"plan: {printable(os.path.relpath(path))}")


def _check_output(arguments: Namespace, workload: Workload, output: Path) -> None:
    words = chain(workload.run, *workload.more_runs, *workload.holdouts, workload.check, workload.outputs)
    named = named_paths(words, workload.folder or Path())
    check_destinations([output], [*workload.sources, *arguments.sources, *filter(os.path.isfile, named)])
    if not arguments.output:
        _check_default_output(output)


def _warn(evaluator: ProgramEvaluator, own_build: bool) -> None:
    """Say what will make the search gain less, before it takes its time."""
    shortest = min(runner.baseline_seconds for runner in (*evaluator.runners, *evaluator.holdouts))
    if shortest < _SHORTEST_RUN and not evaluator.profiler.short:
        warnings.warn("the run is too short to time well: give it 0.3 s of work or more", stacklevel=1)
    profile = evaluator.baseline_profile
    if own_build and (share := profile.get(ELSEWHERE, 0) / total(profile)) > _MOST_ELSEWHERE:
        question = "does --build rebuild everything through passopt cc?"
        warnings.warn(f"{share:.0%} of the profile is in no object that the build compiled: {question}", stacklevel=1)
    for source, reason in evaluator.left_alone.items() if evaluator.files else ():  # else the result says it
        warnings.warn(f"{source} is left as it is: {reason}", stacklevel=1)


def run(arguments: Namespace) -> int:
    build, workload, started = _build_command(arguments), _workload(arguments), time.monotonic()
    level = "the plain build" if build else str(level_of(compile_flags(workload)))
    output = arguments.exe or arguments.output or Path(workload.name)
    if arguments.profiler != "wall" and (build or has_lto(workload)):
        arguments.usage_error("with --build or -flto, the only profiler is wall")
    if not build:
        _check_output(arguments, workload, output)
    proposer = named_proposer(arguments.policy, False, "speed")
    maker = build or find_toolchain(arguments.cc)
    opened = open_evaluator(workload, maker, output, arguments.profiler, arguments.no_secrets)
    with opened as evaluator, progress_bar("candidates", arguments.budget) as bar:
        _warn(evaluator, bool(build))
        budget = CandidateBudget(arguments.budget, progress=lambda _: bar.update())
        tuned = tune(evaluator, proposer, budget, arguments.seed, not arguments.no_branch_counts)
    if wrong := evaluator.failures["wrong output"] + evaluator.failures["crash"]:
        warnings.warn(
            f"{wrong} candidates crashed or gave other output, and were dropped: check for undefined behaviour",
            stacklevel=1,
        )
    if evaluator.last_failure and not tuned.runs:
        warnings.warn(f"the last candidate failed: {printable(evaluator.last_failure, 300)}", stacklevel=1)
    if not build:
        if not arguments.output:  # minutes have passed
            _check_default_output(output)
        write_atomically(output, tuned.executable)
        if output.is_file():  # whoever may read it may run it
            output.chmod((mode := output.stat().st_mode) | (mode & 0o444) >> 2)
    plans = save_plans(evaluator.build, tuned.plans)
    if not arguments.json:
        _print(tuned, level, output, plans)
        return 0
    kept, held = tuned.of_result(tuned.runs), tuned.of_result(tuned.holdouts)
    print_json(
        {
            "speedup": kept.speedup,
            "interval": kept.interval,
            "holdout_speedup": held.speedup if workload.holdouts else None,
            "holdout_interval": held.interval if workload.holdouts else None,
            "runs": [{"command": name, "holdout": is_held, **asdict(each)} for name, is_held, each in _timings(tuned)],
            "fallback": tuned.fallback,
            "best_candidate": tuned.runs and asdict(tuned.runs.overall),
            "candidates": budget.spent,
            "failures": evaluator.failures,
            "seconds": time.monotonic() - started,
            "output": str(output),
            "plans": plans,
            "functions": [asdict(function) for function in tuned.functions],
        }
    )
    return 0
