"""`passopt drill`: break things on purpose, and check what must hold."""

import importlib
import importlib.util
import os
import signal
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path

from cli.drills.findings import Finding
from cli.output import print_json, print_table, printable
from passopt.errors import PassoptError, ToolchainError

# Each is a module of cli.drills with `run(rig) -> list[Finding]`.
DRILLS = {
    "worker-kills": "kill compile workers during searches",
    "trainer-kills": "kill the trainer, also while it saves",
    "server-restart": "kill and restart the server during training",
    "parent-kill": "kill each command, and look for what it leaves",
    "damaged-builds": "1,000 builds, with bits flipped in the cache and processes killed",
    "bad-storage": "a full disk, a read-only one, and two trainers on one folder",
    "memory": "10,000 resets and 200,000 steps",
    "clients": "32 clients at once",
    "mutations": "damaged plans, policies, configs, IR and requests",
    "limits": "requests past each limit, and a module of 50 MB",
    "step-cost": "a step that changes nothing, beside an empty gRPC call",
    "training-load": "how busy training keeps the cores",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "; ".join(f"{name}: {summary}" for name, summary in DRILLS.items())
    add = parser.add_argument
    add("names", nargs="+", choices=(*DRILLS, "all"), metavar="NAME", help="drills from the list below, or all")
    add("--quick", action="store_true", help="a small version, whose timings are shown but not judged")
    add("--seed", type=int, default=0, metavar="N", help="of what is killed or damaged, and when (default: 0)")
    add("--corpus", type=Path, metavar="PATH", help="code for episodes (default: small generated functions)")
    add("--json", action="store_true", help="print one JSON document")


def _findings(name: str, arguments: Namespace) -> list[Finding]:
    from cli.drills.harness import new_rig

    drill = importlib.import_module(f"cli.drills.{name.replace('-', '_')}")
    with new_rig(arguments.seed, arguments.quick, arguments.corpus) as rig:
        findings = drill.run(rig)
    return [replace(each, bound="", holds=True) if each.timed and arguments.quick else each for each in findings]


def _print(name: str, findings: list[Finding]) -> None:
    rows = [
        (each.name, printable(each.value), each.bound, each.bound and ("holds" if each.holds else "FAILS"))
        for each in findings
    ]
    print_table((name, "found", "must be", ""), rows, ["left"] * 4)
    print(flush=True)


def run(arguments: Namespace) -> int:
    if not 0 <= arguments.seed < 2**32:
        arguments.usage_error(f"--seed must be from 0 to {2**32 - 1}")
    if not all(map(importlib.util.find_spec, ("hypothesis", "psutil"))):
        raise ToolchainError("passopt drill needs more packages: pip install hypothesis psutil")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder is removed
    results = {}
    for name in DRILLS if "all" in arguments.names else dict.fromkeys(arguments.names):
        results[name] = _findings(name, arguments)
        if not arguments.json:
            _print(name, results[name])
    if arguments.json:
        print_json({name: list(map(asdict, findings)) for name, findings in results.items()})
    if failed := [f"{name}: {each.name}" for name, findings in results.items() for each in findings if not each.holds]:
        raise PassoptError(f"what must hold did not ({'; '.join(failed)})")
    return 0
