"""passopt combine: put trained advisors into a policy."""

import argparse
from dataclasses import replace
from pathlib import Path

from cli.options import measured, trained_policy
from cli.output import printable
from passopt.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("advisors", type=Path, nargs="+", metavar="ADVISOR", help="a run of `train --advisor`, or one of its policies")
    add("--policy", type=trained_policy, metavar="DIR", help="the policy that gets them (default: shipped)")
    add("--gain-threshold", type=measured(0, 1), metavar="X", help="for speed: the gain worth an untimed edit")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the result")


def run(arguments: argparse.Namespace) -> int:
    from passopt.driver.policies import is_portfolio
    from passopt.policy.network import RUN_POLICIES, SPEC_FILE, Policy, load_policy, read_policy, shipped_policy
    from passopt.policy.objectives import ADVISED
    from passopt.storage import check_destinations

    output, advisors = arguments.output, dict[str, Policy]()
    check_destinations([output / SPEC_FILE], [folder / SPEC_FILE for folder in arguments.advisors], True)
    if is_portfolio(output) or any((output / name / SPEC_FILE).exists() for name in RUN_POLICIES):
        raise InputError(f"{output} holds a training run or a portfolio: choose another folder")
    for folder in arguments.advisors:
        if not (advisor := read_policy(folder)).is_advisor:
            raise InputError(f"the policy in {folder} is for {advisor.objective[:40]!r}, and is no advisor")
        if advisors.setdefault(advisor.objective, advisor) is not advisor:
            raise InputError(f"{folder} is a second {advisor.objective} advisor")
    policy = load_policy(arguments.policy or shipped_policy(ADVISED[advisor.objective]))
    if arguments.gain_threshold is not None:
        if policy.objective != "speed":
            raise InputError("--gain-threshold is for a policy for speed")
        policy = replace(policy, gain_threshold=arguments.gain_threshold)
    policy.with_advisors(*advisors.values()).save(output)
    print(f"wrote a policy with the new advisors ({', '.join(advisors)}) to {printable(output)}")
    return 0
