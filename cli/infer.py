"""`passopt infer`: make one file, or a whole project, smaller."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from cli.plan_server import ask_server
from passopt.compiler.toolchain import ENGINES
from passopt.errors import InputError
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.search.budget import EFFORTS


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "passopt infer INPUT [options] [-- COMPILER FLAGS]"
    parser.epilog = "Words after -- go to the compiler. The baseline is -Oz (-O3 for speed), unless they name a level."
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="C, C++, .ll or .bc; or a compile_commands.json")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-o", "--output", type=Path, metavar="OUT.o", help="the object (default: NAME.o); for a project, a folder")
    where("--in-place", action="store_true", help="for a project: replace the build's own objects")
    amount = parser.add_mutually_exclusive_group().add_argument
    efforts = ", ".join(f"{name} {tries}" for name, tries in EFFORTS.items())
    amount("--effort", choices=tuple(EFFORTS), help=f"tries for each function: {efforts}")
    amount("--budget", type=int, metavar="N", help="tries for each function, on average")
    add("--policy", metavar="DIR|random", help="a policy, a training run or a portfolio (default: the shipped policy)")
    add("--seed", type=int, metavar="N", help="of the search (default: 0)")
    add("--objective", choices=("size", "speed"), default="size", help="a speed plan is predicted: `tune` measures one")
    add("--plan", type=Path, metavar="FILE", help="replay this plan, with no search; for a project, a folder")
    add("--plan-out", type=Path, metavar="FILE", help="save the plan; for a project, a folder")
    add("--engine", choices=ENGINES, help="the compiler's own libLLVM, or the embedded llvmlite (default: auto)")
    add("--cc", metavar="PATH", help="the clang to use")
    add("--jobs", type=int, metavar="N", help="compile workers (default: one for each core)")
    elsewhere = parser.add_mutually_exclusive_group().add_argument
    elsewhere("--server", metavar="ADDRESS", help="get the plan from this `passopt serve` (default: $PASSOPT_SERVER)")
    elsewhere("--ray", metavar="ADDRESS|local", help="for a project: search its files on a Ray cluster")
    add(
        "--frame-growth",
        type=int,
        metavar="BYTES",
        help=f"of stack, in a chain of calls (default: {DEFAULT_FRAME_GROWTH})",
    )
    add("--exclude", action="append", metavar="PATTERN", help="leave these functions as the compiler made them")
    add("--no-secrets", action="store_true", help="the code holds no secrets: it may gain branches and lose wipes")
    add("--unchecked-passes", action="store_true", help="let a plan or policy run passes from outside the catalogue")
    add("--report", type=Path, metavar="FILE.html", help="write a self-contained HTML page")
    add("--json", action="store_true", help="print one JSON document")


def run(arguments: Namespace) -> int:
    # The policy's matrices are tiny, and OpenBLAS's idle threads spin on the cores that the workers need.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from cli.infer_runs import run_file, run_project
    from passopt.driver.driver import Optimiser, Options
    from passopt.driver.shared_server import SharedServer

    given = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    try:
        options = Options(**{name: value for name, value in given.items() if value is not None})
    except InputError as error:
        arguments.usage_error(str(error))
    is_project = arguments.input.suffix.lower() == ".json"
    if arguments.in_place and not is_project:
        arguments.usage_error("--in-place is for a compile_commands.json")
    if arguments.objective == "speed" and arguments.report:
        arguments.usage_error("--report shows bytes saved, so it is for size")
    if arguments.ray is not None and not is_project:
        arguments.usage_error("--ray is for a compile_commands.json")
    address = os.environ.get("PASSOPT_SERVER", "").strip() if arguments.server is None else arguments.server
    if address and arguments.policy and not arguments.plan:
        warnings.warn(f"working locally: the server at {address} has its own policy", stacklevel=1)
    elif address and arguments.objective == "speed" and not arguments.plan:
        warnings.warn("working locally: a shared server plans for size only", stacklevel=1)
    server = SharedServer(address, ask_server, warnings.warn) if address and not arguments.policy else None
    if arguments.ray is not None:
        from passopt.cluster.optimiser import ray_optimiser

    with Optimiser(options, server) if arguments.ray is None else ray_optimiser(options, arguments.ray) as optimiser:
        (run_project if is_project else run_file)(arguments, optimiser)
    return 0
