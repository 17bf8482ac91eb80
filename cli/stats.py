"""`passopt stats`: what the calls of `passopt cc` have saved, and why some were left alone."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from tabulate import tabulate

from passopt.launcher import counts
from passopt.storage import attempting

_ROWS = "calls smaller baseline_bytes bytes_saved gain cache_hits plans_replayed plans_stale plans_missing".split()


def add_arguments(parser: ArgumentParser) -> None:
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
            parts.append(f"{title}:\n" + "\n".join(f"{times:>7,}  {reason}" for reason, times in summary[key].items()))
    return "\n\n".join(parts)


def run(arguments: Namespace) -> int:
    with attempting(f"use {counts.log_path()}"):
        if arguments.zero:
            counts.zero()
        summary = summarise(counts.read_totals())
    print(json.dumps(summary, indent=1) if arguments.json else _text(summary))
    return 0
