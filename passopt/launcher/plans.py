"""Whether a call searches or replays, where its plan is kept, and how its result is reported."""

import hashlib
import os
import re
from pathlib import Path

from msgspec import Struct, json

from passopt.compiler.command import arguments_in
from passopt.driver.settings import BuildConfig, Settings
from passopt.errors import PassoptError, warn
from passopt.launcher.calls import Call, speed_plan_path
from passopt.launcher.counts import count
from passopt.launcher.results import CallResult
from passopt.storage import write_atomically

BISECT_VARIABLE = "PASSOPT_BISECT"  # a folder that `passopt bisect` shares with the calls of its builds

# Flags that tell one build of a source from another. Paths and string macros differ by checkout or commit.
_VARIANT = re.compile(r"-(O|m|std=|-target=|[DU]|f(?!color|no-color|diagnostics|ansi))[^/\"]*")
_JOINED = {"-D": "-D", "-U": "-U", "-target": "--target="}  # so that either spelling names the same plan
_NO_PLAN = "there is no plan to replay"
REPLAY_DIGEST_VERSION = 2  # version 1 vouched for fewer checks, and leads to a full replay


class Order(Struct, frozen=True):
    """What a call is to do: replay `plan`, keep the compiler's output because of `refusal`, or else search."""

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


class ReplayDigest(Struct, frozen=True, kw_only=True):
    """Names the object that a plan gave when it was recorded and checked. It is stored as the plan's `.receipt`.

    A replay that arrives at those very bytes need not compile the baseline again, which is a third of its cost.
    """

    version: int = REPLAY_DIGEST_VERSION
    digest: str
    baseline_bytes: int
    weak_symbols: tuple[str, ...]  # all that building a plan takes from the baseline


def replay_digest_path(plan: Path) -> Path:
    return plan.with_suffix(".receipt")


def digest_of(content: bytes, plan: str, config: BuildConfig) -> str:
    """Return the digest of an object, its plan, and the settings under which it was checked."""
    settings = (config.frame_growth, config.exclude.functions, *(["no secrets"] if config.no_secrets else []))
    return hashlib.sha256(repr((plan, *settings)).encode() + content).hexdigest()


def plan_path(call: Call, settings: Settings) -> Path:
    """Return where a call's plan is recorded: the same in every checkout, and apart for each build of a source."""
    variant = [os.path.basename(call.output)]
    for each in arguments_in(call.flags):
        words = [_JOINED[each.name] + each.value] if each.name in _JOINED else each.words
        variant += filter(_VARIANT.fullmatch, words)
    digest = hashlib.sha256(os.fsencode("\0".join(variant))).hexdigest()[:10]
    if call.source:
        relative = os.path.relpath(os.path.realpath(call.source), os.path.realpath(settings.root))
    else:
        relative = f"{os.path.basename(call.output)}.link"
    parts = ("__" if part == ".." else part for part in f"{relative}.{digest}.json".split("/"))
    return Path(settings.config.plans.folder, *parts)


def _bisect_name(call: Call) -> str:
    return hashlib.sha256(os.fsencode(f"{os.path.abspath(call.output)}\0{call.source}")).hexdigest()[:16]


def order_for(call: Call, settings: Settings) -> Order:
    """Return what the call is to do, by the word of bisect, else a speed plan, else `plans.mode`."""
    if (shared := os.environ.get(BISECT_VARIABLE)) and (trial := Path(shared, "trial")).is_dir():
        (trial / f"{_bisect_name(call)}.seen").touch()
        plan = trial / f"{_bisect_name(call)}.json"
        return Order(plan, forced=True) if plan.exists() else Order(refusal="bisect")
    if call.tuned:
        return Order(Path(speed_plan_path(call.source)))
    if settings.config.plans.mode != "replay":
        return Order()
    plan = plan_path(call, settings)
    return Order(plan) if plan.is_file() else Order(refusal=_NO_PLAN)


def _record(call: Call, settings: Settings, result: CallResult) -> None:
    path = plan_path(call, settings)
    # These need the baseline anyway: for the link, for its diagnostics, or as the bytes differ by checkout.
    needs_baseline = not call.source or result.stdout or result.stderr or os.fsencode(settings.root) in result.content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{result.plan}\n".encode())
        if result.fallback or needs_baseline:
            replay_digest_path(path).unlink(missing_ok=True)
        else:
            digest = digest_of(result.content, result.plan, settings.config)
            stored = ReplayDigest(digest=digest, baseline_bytes=result.baseline_bytes, weak_symbols=result.weak_symbols)
            write_atomically(replay_digest_path(path), json.encode(stored) + b"\n")
    except (OSError, PassoptError) as error:
        warn(f"the plan was not recorded: {error}")


def conclude(call: Call, settings: Settings, result: CallResult, cached: bool) -> None:
    """Record the plan, count the call, and say so if a plan is stale or missing."""
    name, mode = call.source or call.output, settings.config.plans.mode
    if shared := os.environ.get(BISECT_VARIABLE):
        if not (result.fallback or Path(shared, "trial").is_dir()):
            suspect = Suspect(os.path.abspath(name), result.plan, result.functions)
            write_atomically(Path(shared, f"{_bisect_name(call)}.json"), json.encode(suspect))
        return
    missing, tuned = result.fallback == _NO_PLAN, bool(call.tuned)
    if mode == "record" and result.plan and not tuned:
        _record(call, settings, result)
    if tuned and result.stale:
        warn(f"{name} has a stale speed plan, and is left as it is: run passopt tune with these flags")
    elif missing or result.stale:
        warn(f"{name} has {'no' if missing else 'a stale'} plan: build with PASSOPT_PLANS=record to renew it")
    replayed = not result.fallback if tuned else mode == "replay" and result.plan
    notes = {"cache hit": cached, "replayed": replayed, "stale": result.stale, "missing": missing}
    gain, sizes = ("faster", (0, 0)) if tuned else ("smaller", (result.baseline_bytes, result.size))
    count(
        ("kept" if result.fallback else gain, result.fallback or "", *sizes),
        *((note, "", 0, 0) for note, happened in notes.items() if happened),
    )
