"""`passopt drill`: break things on purpose, and check that passopt survives."""

import importlib.util
import pkgutil
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cli.main import configure_grpc
from cli.options import counted
from cli.output import print_json, print_table, printable
from passopt.errors import PassoptError, ToolchainError

if TYPE_CHECKING:
    from cli.drills.harness import Figure

# Each has its module of cli.drills, where a function of its name takes a Harness and returns figures, and a summary.
DRILLS = {
    "worker-kills": ("processes", "kill compile workers during searches"),
    "trainer-kills": ("training", "kill the trainer, also while it saves"),
    "server-restart": ("training", "kill and restart the server during training"),
    "parent-kill": ("processes", "kill each command, and look for processes that it leaves"),
    "damaged-builds": ("storage", "build 1,000 times, with bits flipped in the cache and processes killed"),
    "bad-storage": ("storage", "work on a full disk, on a read-only one, and with two trainers on one folder"),
    "memory": ("load", "measure the server's memory over 10,000 resets and 200,000 steps"),
    "clients": ("load", "serve 32 clients at once"),
    "mutations": ("mutations", "damage plans, policies, configs, IR and requests"),
    "limits": ("load", "send requests past each limit, and a module of 50 MB"),
    "step-cost": ("load", "time a step that changes nothing, beside an empty gRPC call"),
    "training-load": ("training", "measure how busy training keeps the cores"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "; ".join(f"{name}: {summary}" for name, (_, summary) in DRILLS.items())
    add = parser.add_argument
    add("names", nargs="+", choices=(*DRILLS, "all"), metavar="NAME", help="the drills to run, or all")
    add("--quick", action="store_true", help="run a small version, whose timings are shown but not checked")
    add("--seed", type=counted(0, 2**32 - 1), default=0, metavar="N", help="picks what is broken (default: 0)")
    add("--corpus", type=Path, metavar="PATH", help="code for episodes (default: small generated functions)")
    add("--json", action="store_true", help="print one JSON document")


def _run_drill(name: str, arguments: Namespace) -> list["Figure"]:
    from cli.drills.harness import Harness

    drill = pkgutil.resolve_name(f"cli.drills.{DRILLS[name][0]}:{name.replace('-', '_')}")
    with Harness(arguments.seed, arguments.quick, arguments.corpus) as harness:
        figures = drill(harness)
    return [replace(each, bound="", holds=True) if each.timed and arguments.quick else each for each in figures]


def _print(name: str, figures: list["Figure"]) -> None:
    rows = [
        (each.name, printable(each.value), each.bound, each.bound and ("holds" if each.holds else "FAILS"))
        for each in figures
    ]
    print_table((name, "found", "must be", ""), rows, ["left"] * 4)
    print(flush=True)


def run(arguments: Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("hypothesis", "psutil"))):
        raise ToolchainError("passopt drill needs more packages: pip install hypothesis psutil")
    configure_grpc()
    results = {}
    for name in DRILLS if "all" in arguments.names else dict.fromkeys(arguments.names):
        results[name] = _run_drill(name, arguments)
        if not arguments.json:
            _print(name, results[name])
    if arguments.json:
        print_json({name: list(map(asdict, figures)) for name, figures in results.items()})
    if failed := [f"{name}: {each.name}" for name, figures in results.items() for each in figures if not each.holds]:
        raise PassoptError(f"some checks failed ({'; '.join(failed)})")
    return 0
