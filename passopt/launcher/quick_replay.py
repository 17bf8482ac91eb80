"""Replaying a plan without compiling the baseline, where its receipt shows that nothing has changed."""

import tempfile
from pathlib import Path

from passopt.compiler.admission import is_plainly_understood
from passopt.compiler.expansion import Expansion
from passopt.compiler.invocation import expand
from passopt.flags import without_side_effects
from passopt.launcher.calls import Call
from passopt.launcher.optimiser import engine_for, result_of
from passopt.launcher.outputs import run_own_command
from passopt.launcher.receipts import RECEIPT_VERSION, Receipt, digest_of, receipt_path
from passopt.launcher.results import Result
from passopt.launcher.settings import Settings
from passopt.objects import ObjectFile, Symbol
from passopt.outcome import Outcome
from passopt.plan import check_plan, load_plan
from passopt.staging import Staging
from passopt.storage import read_versioned
from passopt.unit import Unit

_FRONT_END_ONLY = ("-emit-llvm", "-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists")
_BACK_END_DIAGNOSTICS = ("-R", "-Wframe-larger", "-Wstack-usage", "-Werror=frame-larger")


def _silent_front_end(call: Call, expansion: Expansion) -> bytes | None:
    """None if the compiler has anything to say: the user's own command should say it."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        output, flags = Path(scratch, "out.bc"), (*without_side_effects(call.flags), *expansion.muting_flags)
        words = [*call.command, *flags, *_FRONT_END_ONLY, "-c", "-x", call.language]
        done = run_own_command([*words, call.source, "-o", str(output)], capture=True)
        return None if done.returncode or done.stdout or done.stderr else output.read_bytes()


def _recorded_baseline(receipt: Receipt) -> ObjectFile:
    weak = Symbol(size=0, is_function=False, binding="STB_WEAK", visibility="", address=(0, 0))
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
        if not (bitcode := _silent_front_end(call, expansion)):
            return None
        unit = Unit(call.source, compiler, tuple(call.flags), bitcode, _recorded_baseline(receipt), None, expansion)
        staging = Staging(unit, pool, settings.function_filter())
        if not is_plainly_understood(unit) or staging.fingerprint != plan.fingerprint:
            return None
        built = staging.build(plan)
        if digest_of(built.content, plan.to_json(), settings.config) != receipt.digest:
            return None
        return result_of(Outcome(unit.baseline, built, plan, pool.info.name), pool)
