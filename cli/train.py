"""passopt train: train a policy, or evaluate a stored one."""

import argparse
import dataclasses
import os
import signal
import warnings
from functools import partial
from pathlib import Path

from cli.output import print_json, printable
from passopt.errors import InputError
from ppo.config import SETTINGS, Setting, read_settings

_SCALARS = [setting for setting in SETTINGS.values() if setting.kind in (int, float)]


def _checked(setting: Setting, text: str) -> object:
    try:
        return setting.check(setting.kind(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be {setting.range}, not {text!r}") from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-t", "--training", type=str.upper, choices=("Y", "N"), required=True, help="Y trains or resumes; N evaluates")
    add("-l", "--logdir", type=Path, default=Path("runs/default"), metavar="DIR", help="(default: %(default)s)")
    add(
        "--corpus",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="source or IR, a folder, a compile_commands.json or a built corpus (default: the built-in one)",
    )
    add("--objective", choices=("size", "speed"), default="size", help="only size can be trained for")
    add("--target", metavar="TRIPLE", help="the machine to compile the corpus for")
    add("--env", action="append", default=[], metavar="HOST:PORT", help="a running server (default: start one)")
    add("--algorithm", default="ppo", metavar="NAME", help="the learner: ppo")
    add(
        "--init",
        metavar="POLICY|shipped|none",
        help="what a new run goes on from (default: shipped with --corpus, else none, which is fresh weights)",
    )
    add("--config", type=Path, metavar="FILE.toml", help="settings, by the names below; flags override them")
    add("--unchecked-passes", action="store_true", help="allow the config's `pipelines`, and policies that have such")
    add("--json", action="store_true", help="print the result as JSON")
    group = parser.add_argument_group("settings", "A resumed run keeps its own, but for those given again.")
    for setting in _SCALARS:
        group.add_argument(
            setting.flag,
            type=partial(_checked, setting),
            metavar="N" if setting.kind is int else "X",
            help=f"{setting.limits.description} (default: {setting.default})",
        )


def run(arguments: argparse.Namespace) -> int:
    if arguments.objective != "size":
        raise InputError("training for speed is not available yet: the objective is size")
    if arguments.algorithm.lower() != "ppo":
        raise InputError(f"there is no learner {arguments.algorithm!r}: choose ppo")
    if arguments.env and (arguments.corpus or arguments.target):
        warnings.warn("a server named by --env has its own corpus and target: give those to `serve`", stacklevel=1)
    settings = read_settings(arguments.config) if arguments.config else {}
    settings |= {s.name: value for s in _SCALARS if (value := getattr(arguments, s.name)) is not None}

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy loads: compiling needs the cores
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from ppo.logdir import Logdir
    from ppo.runs import evaluate, train
    from ppo.servers import Servers

    logdir = Logdir(arguments.logdir, arguments.unchecked_passes)
    servers = Servers(arguments.env) if arguments.env else Servers((), arguments.corpus, arguments.target)
    if arguments.training == "Y":
        report = train(logdir, servers, settings, arguments.init)
    else:
        report = evaluate(logdir, servers, settings)

    if arguments.json:
        print_json(dataclasses.asdict(report))
    else:
        print(f"{printable(report.policy)}: {report.steps} steps, {report.updates} updates, {report.episodes} episodes")
        print(
            f"gain {report.gain:.2%}, against {report.random_gain:.2%} for random, "
            f"at {report.tries} tries on each of {report.functions} development functions"
        )
    return 0
