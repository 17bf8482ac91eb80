"""`passopt bisect`: find the decision that makes a test fail."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict

from passopt.launcher.bisection import Culprit, find_culprit
from passopt.objects.demangle import demangle


def _command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from error
    if not words:
        raise argparse.ArgumentTypeError("the command is empty")
    if {"&&", "||", ";", "|", ">", "<"} & set(words):
        raise argparse.ArgumentTypeError("it runs without a shell: put it in a script, or in sh -c '...'")
    return words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--build", required=True, type=_command, metavar="CMD", help="rebuilds everything through passopt cc: make -B"
    )
    parser.add_argument("--test", required=True, type=_command, metavar="CMD", help="exits 0 when the program is right")
    parser.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="a longer test has failed (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def _text(culprit: Culprit) -> str:
    step = culprit.decision
    cause = f"function: {demangle(step.function)}\n{culprit.cause}" if step.function else culprit.cause
    advice = "To leave it alone, run this link with PASSOPT_DISABLE=1."
    if exclusion := culprit.exclusion:
        key, pattern = exclusion[0], json.dumps(exclusion[1], ensure_ascii=False)
        advice = f"To leave it alone, add to passopt.toml:\n[exclude]\n{key} = [{pattern}]"
    return f"file:     {culprit.file}\n{cause}\n\n{advice}"


def run(arguments: argparse.Namespace) -> int:
    if not arguments.timeout > 0:
        arguments.usage_error("--timeout must be above 0")
    culprit = find_culprit(
        arguments.build, arguments.test, arguments.timeout, lambda line: print(line, file=sys.stderr)
    )
    document = {"file": culprit.file, **asdict(culprit.decision), "builds": culprit.builds}
    print(json.dumps(document, indent=1) if arguments.json else _text(culprit))
    return 0
