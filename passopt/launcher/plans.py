"""Whether a call searches or replays, where its plan is kept, and how its result is reported."""

import hashlib
import os
import re
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from passopt.compiler.command import arguments_in
from passopt.driver.settings import BuildConfig, Settings
from passopt.errors import InputError, PassoptError, warn
from passopt.launcher.calls import Call, speed_plan_path
from passopt.launcher.counts import count
from passopt.launcher.journal import note
from passopt.launcher.outputs import keep_report
from passopt.launcher.results import CallResult, StrictFailure
from passopt.storage import read_bytes, read_versioned, write_atomically

BISECT_VARIABLE = "PASSOPT_BISECT"  # a folder that `passopt bisect` shares with the calls of its builds

# Flags that tell one build of a source from another. Paths and string macros differ by checkout or commit.
_VARIANT = re.compile(r"-(O|m|std=|-target=|[DU]|f(?!color|no-color|diagnostics|ansi))[^/\"]*")
_JOINED = {"-D": "-D", "-U": "-U", "-target": "--target="}  # so that either spelling names the same plan
_HASH_DIGITS = 10
_NO_PLAN = "there is no plan to replay"
REPLAY_DIGEST_VERSION = 2  # version 1 vouched for fewer checks, and leads to a full replay


class Order(Struct, frozen=True):
    """What a call is to do: replay `plan` or one of `relatives`, keep the compiler's output, or else search."""

    plan: Path | None = None
    forced: bool = False  # for bisect: take the plan's object whatever its size
    refusal: str | None = None  # why the compiler's output is kept
    relatives: tuple[Path, ...] = ()  # plans that were recorded for the same source with other flags
    target: str = ""  # as in ReplayDigest
    source: str = ""

    @property
    def replays(self) -> bool:
        return bool(self.plan or self.relatives)

    @property
    def identity(self) -> tuple[object, ...]:
        plans = [*filter(None, [self.plan]), *self.relatives]
        files = [*plans, *filter(Path.exists, map(replay_digest_path, plans if self.relatives else ()))]
        return bool(self.plan), [file.read_bytes() for file in files], self.forced

    def refused(self) -> CallResult:
        """Return the result of a call that has no plan to carry out."""
        return CallResult(fallback=self.refusal or _NO_PLAN, missing=self.refusal in (None, _NO_PLAN))

    def choose(self, fingerprint: str, code: str, baseline_bytes: int) -> Path | None:
        """Return the plan for a unit with this IR and this baseline, or else the one that is stale, if there is one."""
        ranked: list[tuple[int, bool, int, Path]] = []
        for path in (*filter(None, [self.plan]), *self.relatives):
            try:
                made_for = json.decode(read_bytes(path).removeprefix(BOM_UTF8), type=_MadeFor).fingerprint
            except (InputError, DecodeError):
                made_for = None
            recorded, same_ir = _recorded(path), made_for == fingerprint
            same_target = recorded.target == self.target
            fits = (
                path == self.plan and (same_ir or made_for is None),  # if it is broken, the user must hear of it
                recorded.code == code and made_for in (fingerprint, ""),
                same_ir and same_target,  # another version of the compiler gives other code
                same_ir and not recorded.target and recorded.baseline_bytes == baseline_bytes,  # an older digest
                path == self.plan,
                same_target and (recorded.source != self.source or not self.source),
            )
            if any(fits):
                ranked.append((fits.index(True), not same_target, recorded.size, path))
        return min(ranked)[-1] if ranked else None


class _MadeFor(Struct):
    fingerprint: str = ""


class Suspect(Struct, frozen=True):
    """An object that passopt changed in the build that bisect looks into."""

    name: str
    plan: str
    functions: tuple[str, ...]
    is_link: bool


class ReplayDigest(Struct, frozen=True, kw_only=True):
    """Names the object that a plan gave when it was recorded and checked. It is stored as the plan's `.receipt`.

    A replay that arrives at those very bytes need not compile the baseline again, which is a third of its cost.
    """

    version: int = REPLAY_DIGEST_VERSION
    digest: str = ""  # empty if a replay needs the baseline anyway
    baseline_bytes: int = 0
    weak_symbols: tuple[str, ...] = ()  # all that building a plan takes from the baseline
    # By these a build with other flags knows the plan for its own.
    size: int = 0
    code: str = ""  # a digest of the baseline's machine code
    target: str = ""  # a digest of the flags in the plan's name, less the macros and in any order
    source: str = ""  # a digest of the source file


def replay_digest_path(plan: Path) -> Path:
    return plan.with_suffix(".receipt")


def _recorded(plan: Path) -> ReplayDigest:
    with suppress(InputError):
        return read_versioned(replay_digest_path(plan), ReplayDigest, "receipt", REPLAY_DIGEST_VERSION)
    return ReplayDigest()


def digest_of(content: bytes, plan: str, config: BuildConfig) -> str:
    """Return the digest of an object, its plan, and the settings under which it was checked."""
    settings = (config.frame_growth, config.exclude.functions, *(["no secrets"] if config.no_secrets else []))
    return hashlib.sha256(repr((plan, *settings)).encode() + content).hexdigest()


def _variant(call: Call) -> list[str]:
    spelt = (
        [_JOINED[each.name] + each.value] if each.name in _JOINED else each.words for each in arguments_in(call.flags)
    )
    return [word for words in spelt for word in words if _VARIANT.fullmatch(word)]


def _hash(words: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:_HASH_DIGITS]


def _target(call: Call) -> str:
    return _hash(sorted({word for word in _variant(call) if not word.startswith(("-D", "-U"))}))


def _source(call: Call) -> str:
    return call.source and _hash(os.fsdecode(Path(call.source).read_bytes().removeprefix(BOM_UTF8)).splitlines())


def plan_path(call: Call, settings: Settings) -> Path:
    """Return where a call's plan is recorded: the same in every checkout, and apart for each build of a source."""
    digest = _hash([os.path.basename(call.output), *_variant(call)])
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
        return Order(Path(call.link_plan or speed_plan_path(call.source)))
    if settings.config.plans.mode != "replay":
        return Order()
    plan = plan_path(call, settings)
    named_alike = re.compile(rf"{re.escape(plan.name.rsplit('.', 2)[0])}\.[0-9a-f]{{{_HASH_DIGITS}}}\.json")
    names = sorted(filter(named_alike.fullmatch, os.listdir(plan.parent))) if plan.parent.is_dir() else []
    if not names:
        return Order(refusal=_NO_PLAN)
    relatives = tuple(plan.with_name(name) for name in names if name != plan.name)
    return Order(plan if plan.name in names else None, relatives=relatives, target=_target(call), source=_source(call))


def _record(call: Call, settings: Settings, result: CallResult) -> None:
    path = plan_path(call, settings)
    # These need the baseline anyway: for the link, for its diagnostics, or as the bytes differ by checkout.
    needs_baseline = not call.source or result.stdout or result.stderr or os.fsencode(settings.root) in result.content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{result.plan}\n".encode())
        stored = ReplayDigest(
            digest="" if result.fallback or needs_baseline else digest_of(result.content, result.plan, settings.config),
            baseline_bytes=result.baseline_bytes,
            weak_symbols=result.weak_symbols,
            size=result.size,
            code=result.code,
            target=_target(call),
            source=_source(call),
        )
        write_atomically(replay_digest_path(path), json.encode(stored) + b"\n")
    except (OSError, PassoptError) as error:
        warn(f"the plan was not recorded: {error}")


def _complaint(call: Call, result: CallResult, strict: bool) -> str | None:
    """Return what the user must hear of the call's result, which in strict mode is a failure."""
    name = call.source or call.output
    if call.tuned and result.stale:
        return f"{name} has a stale speed plan: run passopt tune with these flags"
    if result.missing or result.stale:
        return f"{name} has {'no' if result.missing else 'a stale'} plan: build with PASSOPT_PLANS=record to renew it"
    if result.unable and strict and (result.mendable or not call.tuned):
        return f"cannot work on {name}: {result.reason}"
    return (
        f"{name} is left as it is: {result.reason}" if result.mendable or (result.unable and not call.source) else None
    )


def conclude(call: Call, settings: Settings, result: CallResult, cached: bool) -> None:
    """Record the plan, count the call, and say what is amiss. In strict mode, raise StrictFailure for that."""
    name, config, tuned = call.source or call.output, settings.config, bool(call.tuned)
    if shared := os.environ.get(BISECT_VARIABLE):
        if result.mendable:
            warn(f"{name} is left as it is: {result.reason}")
        if not (result.fallback or Path(shared, "trial").is_dir()):
            suspect = Suspect(os.path.abspath(name), result.plan, result.functions, is_link=not call.source)
            write_atomically(Path(shared, f"{_bisect_name(call)}.json"), json.encode(suspect))
        return
    replayed = not result.fallback if tuned else config.plans.mode == "replay" and result.plan
    notes = {"cache hit": cached, "replayed": replayed, "stale": result.stale, "missing": result.missing}
    gain, sizes = ("faster", (0, 0)) if tuned else ("smaller", (result.baseline_bytes, result.size))
    count(
        ("kept" if result.fallback else gain, result.fallback or "", *sizes),
        *((kind, "", 0, 0) for kind, happened in notes.items() if happened),
    )
    if complaint := _complaint(call, result, config.strict):
        if config.strict:
            raise StrictFailure(complaint)
        warn(complaint)
    if config.plans.mode == "record" and result.plan and not tuned:
        _record(call, settings, result)
    note(call.image or call.output, call.source, result.reason, result.baseline_bytes, result.size)
    if config.cache.megabytes:
        keep_report(call.image or call.output, call.source, result.report)
