"""passopt adapt: fit a policy to the user's own code."""

import argparse
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from cli.options import add_options, measured, trained_policy
from cli.output import print_json, printable
from passopt.adaptation.run import ADAPTED, Adaptation, Adapter, Gains
from passopt.adaptation.splits import Clock, project_splits
from passopt.compiler.toolchain import find_toolchain
from passopt.corpus.sources import user_sources
from passopt.driver.policies import is_portfolio
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.mining.evaluator import tries_cache
from passopt.mining.examples import Examples
from passopt.policy.network import RUN_POLICIES, SPEC_FILE, Policy, load_policy, shipped_policy
from passopt.storage import check_destinations

METHODS = ("fine-tuning", "maml")  # the first is the default, since it wins on the development split


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Compiler flags go after --."
    add, start = parser.add_argument, parser.add_mutually_exclusive_group()
    add("project", type=Path, metavar="PROJECT", help="a folder, a compile_commands.json or one file")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the policy")
    add("--minutes", type=measured(0.001, 1440), default=5.0, metavar="N", help="at most about this long (default: 5)")
    add("--cpu-time", action="store_true", help="count the minutes in CPU time over all processes")
    start.add_argument("--method", choices=METHODS, help="maml starts from meta-trained weights (default: fine-tuning)")
    start.add_argument(
        "--policy", type=trained_policy, metavar="DIR", help="the policy to start from (default: shipped)"
    )
    add("--test-share", type=measured(0, 0.8), default=0.0, metavar="X", help="the share of code kept for a test")
    add_options(parser, "--target", "--seed", "--engine", "--cc", "--jobs", "--json")


def _fine_tuned(policy: Policy, choices: Examples) -> Policy:
    from ppo.adaptation import fine_tuned  # TensorFlow is slow to load, and the search needs its memory

    return fine_tuned(policy, choices)


def _say(text: str) -> None:
    print(f"passopt: {text}", file=sys.stderr)


def _policies(arguments: argparse.Namespace) -> tuple[Policy, list[Policy]]:
    """Return the policy to start from, and the policies that the new one must beat."""
    output = arguments.output
    if any(map(is_portfolio, filter(None, (output, arguments.policy)))):
        raise InputError("adapt works on one policy, not on a portfolio")
    if any(os.path.isfile(output / name / SPEC_FILE) for name in RUN_POLICIES):
        raise InputError(f"{output} holds a training run: choose another folder")
    given = load_policy(arguments.policy)
    rivals = [load_policy(output), given] if os.path.isfile(output / SPEC_FILE) else [given]
    if other := next((policy.objective for policy in rivals if policy.objective != "size"), None):
        raise InputError(f"adapt is for size, not for a policy for {other[:40]!r}")
    if (given.training or {}).get("method") == ADAPTED:
        warnings.warn(f"{arguments.policy} may have trained on the functions that are held back now", stacklevel=1)
    return load_policy(shipped_policy("size-maml")) if arguments.method == "maml" else given, rivals


def _line(label: str, gains: Gains) -> str:
    scope = f"{gains.functions:,} {label} functions, {gains.baseline_bytes:,} bytes"
    return f"gain at fast effort on {scope}: {gains.before:.2%} before, {gains.after:.2%} after"


def _report(result: Adaptation, arguments: argparse.Namespace) -> None:
    if arguments.json:
        figures = vars(result) | {"policy": str(arguments.output), "habits": result.policy.actions.defaults}
        print_json(msgspec.to_builtins(figures))
        return
    print(_line("held-back", result.held_back))
    if result.test:
        print(_line("test", result.test))
    verdict = "the new policy is better: it is" if result.improved else "the new policy is no better: the old one is"
    print(f"{verdict} in {printable(arguments.output)}")


def run(arguments: argparse.Namespace) -> int:
    check_destinations([arguments.output / SPEC_FILE], [], folders_to_come=True)
    start, rivals = _policies(arguments)
    sources = user_sources([arguments.project], arguments.target, arguments.flags)
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    with EnginePool(toolchain.library, arguments.jobs, cache=tries_cache()) as pool:
        clock, threads = Clock(60 * arguments.minutes, pool, arguments.cpu_time), ThreadPoolExecutor(pool.jobs)
        try:
            splits = project_splits(
                sources, toolchain.compiler, pool, threads, clock, arguments.test_share, arguments.seed
            )
            result = Adapter(pool, threads, clock, _fine_tuned, _say, arguments.seed).adapt(start, rivals, splits)
        except KeyboardInterrupt:
            _say("interrupted: no policy was changed, and the same command reuses the tries so far")
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    result.policy.save(arguments.output)
    _report(result, arguments)
    return 0
