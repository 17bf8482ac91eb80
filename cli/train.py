"""passopt train: train a policy, or evaluate a stored one."""

import argparse
import dataclasses
import os
import signal
import warnings
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from cli.options import EPISODE_OPTIONS, add_options, measured
from cli.output import print_json, printable
from passopt.driver.policies import SHIPPED
from passopt.errors import InputError
from passopt.policy.objectives import served_objective
from ppo.config import ADVISORS, ALGORITHMS, SETTINGS, Setting, read_settings

if TYPE_CHECKING:
    from ppo.runs import RunReport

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
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--objective", choices=("size", "speed"), help="(default: the stored run's, else size)")
    purpose.add_argument("--advisor", choices=ADVISORS, dest="objective", help="train this advisor of a policy")
    add_options(parser, *EPISODE_OPTIONS)
    add("--env", action="append", default=[], metavar="HOST:PORT", help="a running server (default: start one)")
    add(
        "--check-share",
        type=measured(0, 1),
        metavar="X",
        help="of --env episodes to compile again here (default: 0.05)",
    )
    add("--server-wait", type=measured(0, inf), default=300, metavar="SECONDS", help="if all are lost (default: 300)")
    add("--ray", metavar="ADDRESS|local", help="run the servers and rollouts on a Ray cluster; local starts one here")
    add("--algorithm", type=str.lower, metavar="NAME", help=f"the learner: {', '.join(ALGORITHMS)} (default: ppo)")
    add(
        "--init",
        metavar="POLICY|shipped|none",
        help="what a new run goes on from (default: shipped with --corpus or --workloads, else none: fresh weights)",
    )
    add("--config", type=Path, metavar="FILE.toml", help="settings, by the names below; flags override them")
    add("--unchecked-passes", action="store_true", help="allow the config's `pipelines`, and policies that have such")
    add_options(parser, "--json")
    group = parser.add_argument_group("settings", "A resumed run keeps its own, but for those given again.")
    for setting in _SCALARS:
        group.add_argument(
            setting.flag,
            type=partial(_checked, setting),
            metavar="N" if setting.kind is int else "X",
            help=f"{setting.limits.description} (default: {setting.default})",
        )


def _verdict(report: "RunReport") -> str:
    """Return the line that sets the policy's gain beside that of its start and of random choice."""
    from ppo.evaluation import shown, speedup_of

    def figure(gain: float) -> str:
        return f"{speedup_of(gain):.3f}" if report.objective == "speed" else shown(gain, report.objective)

    if report.objective in ADVISORS:
        name, scope = "reward", f"in the mean of {report.functions} development episodes, after {report.tries} tries"
    else:
        name, episodes = ("speed-up", "programs") if report.objective == "speed" else ("gain", "functions")
        scope = f"at {report.tries} tries on each of {report.functions} development {episodes}"
    start = "" if report.starting_gain is None else f"{figure(report.starting_gain)} at the start and "
    return f"{name} {figure(report.gain)}, against {start}{figure(report.random_gain)} for random, {scope}"


def run(arguments: argparse.Namespace) -> int:
    if arguments.algorithm not in (None, *ALGORITHMS):
        raise InputError(f"there is no learner {arguments.algorithm!r}: choose from {', '.join(ALGORITHMS)}")
    if arguments.ray is not None and arguments.env:
        arguments.usage_error("--ray starts its own servers: leave out --env")
    if arguments.check_share and not arguments.env:
        arguments.usage_error("--check-share is for servers named by --env: no others are checked")
    sources = {flag[2:]: value for flag in EPISODE_OPTIONS if (value := getattr(arguments, flag[2:]))}
    if arguments.env and sources:
        warnings.warn(f"a server named by --env has its own {' and '.join(sources)}: tell `serve`", stacklevel=1)
        sources = {}
    settings = read_settings(arguments.config) if arguments.config else {}
    settings |= {s.name: value for s in _SCALARS if (value := getattr(arguments, s.name)) is not None}
    settings |= {"algorithm": arguments.algorithm} if arguments.algorithm else {}

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from passopt.policy.network import shipped_policy
    from ppo.checkpoint import Logdir
    from ppo.runs import evaluate, train
    from ppo.servers.sources import Servers

    folder = arguments.logdir
    if arguments.training == "N" and folder == Path(SHIPPED) and not folder.exists():  # a run may have that name
        folder = shipped_policy(served_objective(arguments.objective or "size"))
    logdir = Logdir(folder, arguments.unchecked_passes)
    servers = Servers(
        arguments.env,
        objective=arguments.objective or "size",
        ray=arguments.ray,
        check_share=arguments.check_share,
        wait_seconds=arguments.server_wait,
        **sources,
    )
    if arguments.training == "Y":
        report = train(logdir, servers, settings, arguments.init, arguments.objective)
    else:
        report = evaluate(logdir, servers, settings, arguments.objective)

    if arguments.json:
        print_json(dataclasses.asdict(report))
    else:
        print(f"{printable(report.policy)}: {report.steps} steps, {report.updates} updates, {report.episodes} episodes")
        print(_verdict(report))
    return 0
