"""Why `passopt cc` would not replay a plan in one of a build's commands. Tuning such a command would gain nothing."""

import os
import re
from pathlib import Path

from passopt.compiler.command import CommandLine, last_of, words_of
from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import run_program
from passopt.launcher.calls import INSEPARABLE, reason_not_to_replay
from passopt.tuning.commands import Compile, LinkCall

WRITES_MORE = "a call that compiles, links and writes another file replays no plan"
_FOR_DEPENDENCIES = re.compile(r"-M(?!J)|-Wp,|--write-")


def _reason_not_to_split(line: CommandLine, folder: Path) -> str | None:
    """Return why a call is not taken apart into a command for each source: each would repeat the driver's warning."""
    listing = os.fsdecode(run_program([*line.compiler, "-###", *words_of(line.arguments)], folder).stderr)
    return f"{INSEPARABLE}, since clang warns: {found[1]}" if (found := re.search("warning: (.*)", listing)) else None


def reason_against_compile(call: Compile) -> str | None:
    """Return why this compile would not replay its source's plan, or None if it would."""
    line = call.line
    if reason := reason_not_to_replay(list(call.flags), linking=not call.output):
        return reason
    if last_of(line.arguments, "--").name:
        return "a call whose inputs follow -- replays no plan"
    if not call.output:
        if any(each.named != "none" for each in line.inputs):
            return "a call that compiles and links with -x replays no plan"
        writing = (each.name for each in line.options if not without_side_effects(each.words))
        return None if all(map(_FOR_DEPENDENCIES.match, writing)) else WRITES_MORE
    if any(each.language in (None, "ir") for each in line.inputs):
        return "a call that also compiles what is not C or C++ replays no plan"
    return _reason_not_to_split(line, call.folder) if len(line.inputs) > 1 else None


def reason_against_link(call: LinkCall) -> str | None:
    """Return why this link, which has LTO, would not replay its plan, or None if it would."""
    if not call.launched:
        return 'its link must go through passopt cc, as with "-DCMAKE_C_LINKER_LAUNCHER=passopt;cc"'
    flags = ["-O2", *words_of(call.line.options)]  # a link needs no level
    if reason := reason_not_to_replay(flags, linking=not call.compiles):
        return reason
    return _reason_not_to_split(call.line, call.folder) if call.compiles else None


def reason_not_to_save(plan: Path) -> str | None:
    """Return why a plan could not be written at this path, or None if it could."""
    folder = plan.parent if os.path.lexists(plan.parent) else plan.parent.parent
    return None if folder.is_dir() and os.access(folder, os.W_OK) else f"its plan cannot be written in {folder}"
