"""Replaying a plan without compiling the baseline, where its receipt shows that nothing has changed."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from passopt.compiler.invocation import expand
from passopt.compiler.unit import Unit
from passopt.launcher.assembly import checked_for_cache
from passopt.launcher.baseline import redirect
from passopt.launcher.calls import Call
from passopt.launcher.optimiser import engine_for, result_of
from passopt.launcher.receipts import RECEIPT_VERSION, Receipt, digest_of, receipt_path
from passopt.launcher.results import Result
from passopt.launcher.settings import Settings
from passopt.objects.contents import Symbol
from passopt.objects.object_file import ObjectFile
from passopt.plans.admission import is_plainly_understood
from passopt.plans.plan import check_plan, load_plan
from passopt.plans.staging import Staging
from passopt.search.outcome import Outcome
from passopt.storage import read_versioned

_FRONT_END_ONLY = ("-emit-llvm", "-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists")
_BACK_END_DIAGNOSTICS = ("-R", "-Wframe-larger", "-Wstack-usage", "-Werror=frame-larger")


def _silent_front_end(call: Call) -> tuple[bytes, str] | None:
    """Return the IR and the dependency file's name, or None if the user's own command has more to say or write."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        if not (command := redirect(call, output := Path(scratch, "out.bc"))):
            return None
        done, written = command.run(*_FRONT_END_ONLY)
        if done.returncode or done.stdout or done.stderr or written:
            return None
        return output.read_bytes(), command.dependency_file


def _recorded_baseline(receipt: Receipt) -> ObjectFile:
    weak = Symbol("", binding="weak")
    return ObjectFile(b"", "", receipt.baseline_bytes, 0, dict.fromkeys(receipt.weak_symbols, weak), frozenset(), {})


def quick_replay(call: Call, settings: Settings, plan_path: Path) -> Result | None:
    """The recorded object, built again from today's source. None if that takes a full replay."""
    if not receipt_path(plan_path).exists() or any(flag.startswith(_BACK_END_DIAGNOSTICS) for flag in call.flags):
        return None
    receipt = read_versioned(receipt_path(plan_path), Receipt, "receipt", RECEIPT_VERSION)
    if receipt.version < RECEIPT_VERSION:
        return None
    plan = load_plan(plan_path)
    check_plan(plan, settings.config.unchecked)
    if plan != plan.without_withdrawn():
        return None
    with engine_for(call, settings.config) as (compiler, pool):
        expansion = expand(compiler, call.flags, Path(call.source), call.language)
        if not (front_end := _silent_front_end(call)):
            return None
        bitcode, dependency_file = front_end
        unit = Unit(call.source, compiler, tuple(call.flags), bitcode, _recorded_baseline(receipt), None, expansion)
        staging = Staging(unit, pool, settings.function_filter())
        if not is_plainly_understood(unit) or staging.fingerprint != plan.fingerprint:
            return None
        built = staging.build(plan)
        if digest_of(built.content, plan.to_json(), settings.config) != receipt.digest:
            return None
        result = result_of(Outcome(unit.baseline, built, plan, pool.info.name), pool)
        return checked_for_cache(replace(result, dependency_file=dependency_file), unit)
