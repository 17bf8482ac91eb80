"""`passopt stats`: what the calls of `passopt cc` have saved, and why some were left alone."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cli.output import print_json, print_table, printable
from passopt.driver.result import gain_of
from passopt.errors import InputError
from passopt.launcher import counts, journal
from passopt.launcher.outputs import Output, outputs_under, project_of
from passopt.storage import attempting, check_destinations, write_together

_ROWS = "calls smaller baseline_bytes bytes_saved gain cache_hits plans_replayed plans_stale plans_missing".split()


def add_arguments(parser: ArgumentParser) -> None:
    about = "list the latest result of each object and image built under DIR (default: the working directory)"
    parser.add_argument("--project", nargs="?", const=".", metavar="DIR", help=about)
    parser.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write that list as a self-contained HTML page"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--zero", action="store_true", help="set all counts to zero first; the cache stays")


def summarise(totals: counts.Totals) -> dict[str, Any]:
    """Return the document that `--json` prints. Its bytes are those of the objects and images that were measured."""

    def reasons(wanted: str) -> dict[str, int]:
        found = [(reason, times) for (kind, reason), (times, _, _) in totals.items() if kind == wanted]
        return dict(sorted(found, key=lambda pair: -pair[1]))

    def times(*kinds: str) -> int:
        return sum(sum(reasons(kind).values()) for kind in kinds)

    before, after = (sum(numbers[column] for numbers in totals.values()) for column in (1, 2))
    return {
        "calls": times("smaller", "faster", "kept", "passed"),
        "smaller": times("smaller"),
        "baseline_bytes": before,
        "bytes": after,
        "bytes_saved": before - after,
        "gain": 1 - after / before if before else 0.0,
        "cache_hits": times("cache hit"),
        "plans_replayed": times("replayed"),
        "plans_stale": times("stale"),
        "plans_missing": times("missing"),
        "fallbacks": reasons("kept"),  # passopt tried, and the compiler's output stands
        "passed_through": reasons("passed"),  # passopt did not try
    }


def _text(summary: dict[str, Any]) -> str:
    rows = [
        (
            key.replace("_", " ").replace("smaller", "made smaller"),
            format(summary[key], ".1%" if key == "gain" else ","),
        )
        for key in _ROWS
    ]
    parts = [tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)]
    for title, key in (("Kept the baseline", "fallbacks"), ("Passed through", "passed_through")):
        if summary[key]:
            parts.append(
                f"{title}:\n" + "\n".join(f"{times:>7,}  {printable(reason)}" for reason, times in summary[key].items())
            )
    return "\n\n".join(parts)


def _summarise_project(outputs: list[Output]) -> dict[str, Any]:
    """Return the document of `--project --json`. Its totals leave out what was passed through, as plain stats do."""
    worked_on = [each for each in outputs if each.measured]
    before, after = sum(each.baseline_bytes for each in worked_on), sum(each.bytes for each in worked_on)
    keys = ("file", "source", "baseline_bytes", "bytes", "fallback")
    return {
        "baseline_bytes": before,
        "bytes": after,
        "bytes_saved": before - after,
        "gain": gain_of(before, after),
        "files": [{key: getattr(each, key) for key in keys} for each in outputs],
    }


def _print_project(outputs: list[Output], summary: dict[str, Any], folder: str) -> None:
    if not outputs:
        print(f"nothing under {printable(folder)} was built through passopt cc")
        return
    rows = [
        (printable(f.file), f.baseline_bytes, f.bytes, f.baseline_bytes - f.bytes, printable(f.fallback or ""))
        for f in outputs
    ]
    print_table(("file", "baseline", "bytes", "saved", "fallback"), rows, ("left", "right", "right", "right", "left"))
    smaller = sum(each.bytes < each.baseline_bytes for each in outputs)
    print(f"\n{smaller} of {len(outputs)} smaller, {summary['bytes_saved']:,} bytes saved ({summary['gain']:.1%})")


def run(arguments: Namespace) -> int:
    folder, outputs = arguments.project or ".", []
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder")
    if arguments.project is not None or arguments.report:
        with attempting(f"read {journal.log_path()}"):
            outputs = outputs_under(folder)
    if arguments.report:
        from passopt.driver.report import render_report  # jinja2 loads only when it is asked for

        built = [Path(path) for each in outputs for path in (each.path, each.source) if path]
        check_destinations([arguments.report], built)
        write_together({arguments.report: render_report(os.path.abspath(folder), project_of(outputs))})
    with attempting(f"use {counts.log_path()}"):
        if arguments.zero:
            counts.zero()
        summary = summarise(counts.read_totals())
    if arguments.json:
        print_json(summary if arguments.project is None else _summarise_project(outputs))
    elif arguments.project is None:
        print(_text(summary))
    else:
        _print_project(outputs, _summarise_project(outputs), folder)
    return 0
