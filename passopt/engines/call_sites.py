"""What LLVM's inliner knows of each call site, read from its interactive advisor.

The advisor sends a site's features to one file, and reads a verdict from another. Every verdict here is "no", so
the module stays as it is. It does not name the site, so each call is first given its number as its inlining cost.
"""

import json
import struct
import tempfile
from collections import defaultdict
from pathlib import Path

from passopt.engines.interface import SITE_FEATURE_NAMES, CallSite
from passopt.engines.llvm_module import Module

ADVISOR = "inliner-ml-advisor-release"
_NUMBERED_BY = "cost_estimate"


def _observations(log: bytes) -> list[dict[str, int]]:
    """Return the features of each site in the advisor's log, which has a line of JSON before each row of numbers."""
    header, _, rest = log.partition(b"\n")
    features = json.loads(header)["features"]
    if any(each["type"] != "int64_t" or each["shape"] != [1] for each in features):
        return []
    row, found, at = struct.Struct(f"={len(features)}q"), [], 0
    while (at := rest.find(b'{"observation"', at)) >= 0:
        at = rest.index(b"\n", at) + 1
        found.append(dict(zip((each["name"] for each in features), row.unpack_from(rest, at), strict=True)))
        at += row.size
    return found


def call_sites(module: Module) -> list[CallSite]:
    """Return each caller and callee that LLVM could join, with the mean features of their calls."""
    calls = list(module.direct_calls())
    for number, (call, _, _) in enumerate(calls):
        module.mark_call(call, b"function-inline-cost", b"%d" % number)
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        Path(scratch, "advisor.in").symlink_to("/dev/zero")
        # Any worker may get this job, and some of their back-end options change what a switch costs.
        with module.llvm.options([f"-inliner-interactive-channel-base={scratch}/advisor"], alone=True):
            module.run(ADVISOR)
        log = Path(scratch, "advisor.out").read_bytes()
    rows = defaultdict(list)
    for seen in _observations(log):
        if 0 <= (number := seen.get(_NUMBERED_BY, -1)) < len(calls):
            rows[calls[number][1:]].append([seen.get(name, 0) for name in SITE_FEATURE_NAMES])
    return [
        CallSite(caller, callee, tuple(sum(column) / len(found) for column in zip(*found, strict=True)))
        for (caller, callee), found in rows.items()
    ]
