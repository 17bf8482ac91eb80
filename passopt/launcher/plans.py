"""Whether a call searches or replays, where its plan is kept, and how its result is reported."""

import hashlib
import os
import re
from pathlib import Path

from msgspec import Struct, json

from passopt.errors import PassoptError, warn
from passopt.launcher.calls import Call
from passopt.launcher.counts import count
from passopt.launcher.receipts import Receipt, receipt_for, receipt_path
from passopt.launcher.results import Result
from passopt.launcher.settings import Settings
from passopt.storage import write_atomically

BISECT_VARIABLE = "PASSOPT_BISECT"  # a folder that `passopt bisect` shares with the calls of its builds

# Flags that tell one build of a source from another. Paths and string macros differ by checkout or commit.
_VARIANT = re.compile(r"-(O|m|std=|-target=|[DU]|f(?!color|no-color|diagnostics|ansi))[^/\"]*")
_NO_PLAN = "there is no plan to replay"


class Order(Struct, frozen=True):
    """Search, unless there is a plan or a reason to do nothing."""

    plan: Path | None = None
    forced: bool = False  # for bisect: take the plan's object whatever its size
    refusal: str | None = None

    @property
    def identity(self) -> tuple[bytes | None, bool]:
        return self.plan.read_bytes() if self.plan else None, self.forced


class Suspect(Struct, frozen=True):
    """An object that passopt changed in the build that bisect looks into."""

    name: str
    plan: str
    functions: tuple[str, ...]


def plan_path(call: Call, settings: Settings) -> Path:
    """The same in every checkout, and different for each way that a source is built."""
    joined = "\0".join(call.flags).replace("-target\0", "--target=").replace("-D\0", "-D").replace("-U\0", "-U")
    variant = [os.path.basename(call.output), *filter(_VARIANT.fullmatch, joined.split("\0"))]
    digest = hashlib.sha256(os.fsencode("\0".join(variant))).hexdigest()[:10]
    if call.source:
        relative = os.path.relpath(os.path.realpath(call.source), os.path.realpath(settings.root))
    else:
        relative = f"{os.path.basename(call.output)}.link"
    parts = ("__" if part == ".." else part for part in f"{relative}.{digest}.json".split("/"))
    return Path(settings.config.plans.folder, *parts)


def _bisect_name(call: Call) -> str:
    return hashlib.sha256(os.fsencode(os.path.abspath(call.output))).hexdigest()[:16]


def order_for(call: Call, settings: Settings) -> Order:
    if (shared := os.environ.get(BISECT_VARIABLE)) and (trial := Path(shared, "trial")).is_dir():
        (trial / f"{_bisect_name(call)}.seen").touch()
        plan = trial / f"{_bisect_name(call)}.json"
        return Order(plan, forced=True) if plan.exists() else Order(refusal="bisect")
    if settings.config.plans.mode != "replay":
        return Order()
    plan = plan_path(call, settings)
    return Order(plan) if plan.is_file() else Order(refusal=_NO_PLAN)


def _record(path: Path, plan: str, receipt: Receipt | None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{plan}\n".encode())
        if receipt:
            write_atomically(receipt_path(path), json.encode(receipt) + b"\n")
        else:
            receipt_path(path).unlink(missing_ok=True)
    except (OSError, PassoptError) as error:
        warn(f"the plan was not recorded: {error}")


def conclude(call: Call, settings: Settings, result: Result, cached: bool) -> None:
    """Record the plan, count the call, and say so if a plan is stale or missing."""
    name, mode = call.source or call.output, settings.config.plans.mode
    if shared := os.environ.get(BISECT_VARIABLE):
        if not (result.fallback or Path(shared, "trial").is_dir()):
            suspect = Suspect(os.path.abspath(name), result.plan, result.functions)
            write_atomically(Path(shared, f"{_bisect_name(call)}.json"), json.encode(suspect))
        return
    if mode == "record" and result.plan:
        _record(plan_path(call, settings), result.plan, receipt_for(result, settings) if call.source else None)
    missing = result.fallback == _NO_PLAN
    if missing or result.stale:
        warn(f"{name} has {'no' if missing else 'a stale'} plan: build with PASSOPT_PLANS=record to renew it")
    notes = {
        "cache hit": cached,
        "replayed": mode == "replay" and result.plan,
        "stale": result.stale,
        "missing": missing,
    }
    count(
        ("kept" if result.fallback else "smaller", result.fallback or "", result.baseline_bytes, result.size),
        *((note, "", 0, 0) for note, happened in notes.items() if happened),
    )
