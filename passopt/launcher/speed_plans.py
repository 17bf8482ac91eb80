"""A call at -O2 or -O3 on a source that `passopt tune` has left a plan for."""

import os
import tempfile
from pathlib import Path

from passopt.errors import PassoptError
from passopt.flags import without_side_effects
from passopt.launcher.calls import Call
from passopt.launcher.counts import count
from passopt.launcher.optimiser import engine_for
from passopt.launcher.outputs import run_own_command, swap_in
from passopt.launcher.plans import warn
from passopt.launcher.settings import load_settings
from passopt.options import SearchOptions
from passopt.outcome import Outcome
from passopt.plan import SpeedPlan, load_plan
from passopt.replay import replay
from passopt.speed.plan_places import speed_plan_path
from passopt.unit import load_unit


def _replay(call: Call, source: str, language: str) -> Outcome | str:
    """Or the reason why not."""
    settings = load_settings(source)
    if settings.source_excluded:
        return "the file is excluded"
    try:
        if not isinstance(plan := load_plan(Path(speed_plan_path(source))), SpeedPlan):
            raise PassoptError(f"{speed_plan_path(source)} is not a plan for speed")
        with engine_for(call, settings.config) as (compiler, pool):
            unit = load_unit(Path(source), without_side_effects(call.flags), compiler, pool, language)
            options = SearchOptions(excluded=settings.function_filter())
            return replay(unit, pool, plan, options, settings.config.unchecked)
    except PassoptError as error:
        warn(f"{source} is left as it is: {error}")
        return "the speed plan cannot be used"


def _tuned_object(call: Call, source: str, language: str) -> bytes | None:
    outcome = _replay(call, source, language)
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
        return None if run_own_command([*words, "-o", str(output)], capture=True).returncode else output.read_bytes()


def build_for_speed(call: Call) -> int:
    """The user's own command runs first, so its diagnostics and side files are the compiler's."""
    stamps = [os.stat(source).st_mtime_ns for source, _ in call.tuned]
    if status := run_own_command(call.words).returncode:
        return status
    objects = {source: code for source, language in call.tuned if (code := _tuned_object(call, source, language))}
    if not objects or stamps != [os.stat(source).st_mtime_ns for source, _ in call.tuned]:
        return 0
    if content := objects[call.source] if call.source else _linked_again(call, objects):
        swap_in(call.output, content)
    return 0
