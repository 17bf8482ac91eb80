"""A call at -O2 or -O3 on a source that `passopt tune` has left a plan for."""

import os
import tempfile
from pathlib import Path

from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import run_program
from passopt.compiler.unit import load_unit
from passopt.errors import PassoptError, warn
from passopt.launcher.baseline import build_baseline
from passopt.launcher.calls import Call
from passopt.launcher.counts import count
from passopt.launcher.optimiser import engine_for
from passopt.launcher.plan_places import speed_plan_path
from passopt.launcher.results import stamp
from passopt.launcher.settings import Settings
from passopt.plans.plan import SpeedPlan, load_plan
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.replay import replay


def _replay(call: Call, source: str, language: str, settings: Settings) -> Outcome | str:
    """Return what the source's plan gives, or the reason for keeping the baseline."""
    if settings.source_excluded:
        return "the file is excluded"
    try:
        if not isinstance(plan := load_plan(Path(speed_plan_path(source))), SpeedPlan):
            raise PassoptError(f"{speed_plan_path(source)} is not a plan for speed")
        with engine_for(call, settings.config) as (compiler, pool):
            unit = load_unit(Path(source), without_side_effects(call.flags), compiler, pool, language)
            options = SearchOptions(excluded=settings.function_filter(), no_secrets=settings.config.no_secrets)
            return replay(unit, pool, plan, options, settings.config.unchecked)
    except PassoptError as error:
        warn(f"{source} is left as it is: {error}")
        return "the speed plan cannot be used"


def _tuned_object(call: Call, source: str, language: str, settings: Settings) -> bytes | None:
    outcome = _replay(call, source, language, settings)
    if isinstance(outcome, str):
        count(("kept", outcome, 0, 0))
        return None
    if outcome.stale:
        warn(f"{source} has a stale speed plan, and is left as it is: run passopt tune with these flags")
        count(("stale", "", 0, 0))
    if outcome.fallback:
        count(("kept", outcome.fallback.partition(":")[0], 0, 0))
        return None
    count(("faster", "", 0, 0), ("replayed", "", 0, 0))
    return outcome.result.content


def _linked_again(call: Call, objects: dict[str, bytes]) -> bytes | None:
    """The call's own program, with `objects` in place of their sources."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        paths = {source: Path(scratch, f"{index}.o") for index, source in enumerate(objects)}
        for source, path in paths.items():
            path.write_bytes(objects[source])
        output = Path(scratch, os.path.basename(call.output))
        words = [str(paths.get(word, word)) for word in without_side_effects(call.words)]
        # If the driver is killed, its temporary objects go with our folder.
        done = run_program(["env", f"TMPDIR={scratch}", *words, "-o", str(output)])
        return None if done.returncode else output.read_bytes()


def build_for_speed(call: Call, settings: dict[str, Settings]) -> None:
    """Write the call's object or program, given each tuned source's settings. Raises CompilerFailed."""
    stamps = [stamp(source) for source, _ in call.tuned]
    baseline, content = build_baseline(call), None
    if not (call.source or baseline.is_whole):  # a second link would write over its map, say
        count(("kept", "the link writes other files", 0, 0))
    else:
        tuned = {source: _tuned_object(call, source, language, settings[source]) for source, language in call.tuned}
        objects = {source: code for source, code in tuned.items() if code}
        if objects and stamps == [stamp(source) for source, _ in call.tuned]:
            content = objects[call.source] if call.source else _linked_again(call, objects)
    baseline.deliver(call, content)
