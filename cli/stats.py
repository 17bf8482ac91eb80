"""`passopt stats`"""

import argparse
import json
from dataclasses import asdict

from tabulate import tabulate

from passopt.errors import PassoptError
from passopt.launcher import counts
from passopt.launcher.summary import Summary, summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--zero", action="store_true", help="set all counts to zero first; the cache stays")


def _text(summary: Summary) -> str:
    rows = [
        ("calls", f"{summary.calls:,}"),
        ("made smaller", f"{summary.smaller:,}"),
        ("baseline bytes", f"{summary.baseline_bytes:,}"),
        ("bytes saved", f"{summary.bytes_saved:,}"),
        ("gain", f"{summary.gain:.1%}"),
        ("cache hits", f"{summary.cache_hits:,}"),
        ("plans replayed", f"{summary.plans_replayed:,}"),
        ("plans stale", f"{summary.plans_stale:,}"),
        ("plans missing", f"{summary.plans_missing:,}"),
    ]
    parts = [tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)]
    for title, reasons in (("Kept the baseline", summary.fallbacks), ("Passed through", summary.passed_through)):
        if reasons:
            parts.append(f"{title}:\n" + "\n".join(f"{times:>7,}  {reason}" for reason, times in reasons.items()))
    return "\n\n".join(parts)


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.zero:
            counts.zero()
        summary = summarise(counts.read_totals())
    except OSError as error:
        raise PassoptError(f"cannot use {counts.log_path()}: {error.strerror}") from error
    print(json.dumps(asdict(summary), indent=1) if arguments.json else _text(summary))
    return 0
