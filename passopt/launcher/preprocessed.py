"""All that a compilation reads, found by running the preprocessor alone."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from passopt.compiler.flags import without_side_effects, without_side_files
from passopt.launcher.calls import Call
from passopt.storage import Stamp, stamp

# These write down the command itself or the time that it took, or add to a log, so no other run can stand in.
_RUN_RECORDS = re.compile(r"-(MJ|gen-cdb|fproc-stat|ftime-report|header-include-f|diagnostic-log|(v|-verbose|time)$)")
# In the front end's command: inputs that lead to others, which the preprocessor does not list.
_HIDDEN_INPUTS = re.compile(r"@|-(include-pch|fmodules$|fmodule-file|fprebuilt-module|no-integrated-as|i?vfs)")
_NOT_READ = frozenset({"-o", "-MT", "-dependency-file", "-main-file-name"})  # options whose value is no input
_TARGET = "passopt-inputs"
_LIST_INPUTS = ("-dependency-file", "-", "-MT", _TARGET, "-sys-header-deps")
_FRONT_END = re.compile(r'^ "[^"\n]+" -cc1 .*', re.MULTILINE)
_WORD = re.compile(r'"((?:[^"\\]|\\.)*)"|(\S+)')
_LISTED_FILE = re.compile(r"(?:\\ |\S)+")


class Inputs(Struct, frozen=True):
    """The digest of all that decides a compilation's result, and the files that it reads."""

    digest: bytes
    stamps: dict[str, Stamp]

    def unchanged(self) -> bool:
        return all(stamp(path) == old for path, old in self.stamps.items())


def records_its_run(flags: Sequence[str]) -> bool:
    """Return whether a command with `flags` writes or prints something that only that very command can."""
    return any(map(_RUN_RECORDS.match, flags))


def files_named(job: Sequence[str]) -> Iterator[str]:
    """Yield all that could be a file's name among the arguments of an expanded command, but its usual outputs."""
    for before, word in pairwise(job):
        if before not in _NOT_READ:
            yield word
            while word := word.partition("=")[2]:
                yield from (word, *word.split(","))


def _listed_files(rule: bytes) -> list[str]:
    line = os.fsdecode(rule).replace("\\\n", "").partition("\n")[0]
    return [name.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$") for name in _LISTED_FILE.findall(line)]


def preprocess(call: Call) -> Inputs | None:
    """Return the call's inputs, or None if there may be more than the compiler says. It writes no file."""
    if records_its_run(call.flags):
        return None
    listing = ("-MD", "-MF", "-", *(word for each in _LIST_INPUTS for word in ("-Xclang", each)))
    # -v shows the compiler's version and the flags as it expands them: -march=native, config files, CPATH.
    quiet = ("-w", "-Qunused-arguments", "-fno-crash-diagnostics", "-E", "-v", "-x", call.language, call.source)
    command = [*call.command, *without_side_effects(call.flags), *listing, *quiet, "-o", "-"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    text, banner = done.stdout, os.fsdecode(done.stderr)
    _, is_listed, rule = text.rpartition(f" {_TARGET}:".encode())
    if done.returncode or not (is_listed and text.startswith(b"# 1 ") and (front_end := _FRONT_END.search(banner))):
        return None
    words = [plain or re.sub(r"\\(.)", r"\1", quoted) for quoted, plain in _WORD.findall(front_end[0])]
    read = {path: stamp(path) for path in _listed_files(rule)}
    if any(map(_HIDDEN_INPUTS.match, words)) or not all(map(os.path.isfile, read)):
        return None
    if "-debug-info-kind" not in banner and without_side_files(call.flags) == tuple(call.flags):
        banner = re.sub(r'"-f\w+-compilation-dir=[^"]*"|-f\w+-compilation-dir=\S*', "", banner)
    folders = [""] if "/" in call.command[0] else os.get_exec_path()
    wrappers = [os.path.join(folder, call.command[0]) for folder in folders]
    programs = [*filter(None, map(stamp, (words[0], *wrappers)))]
    digest = hashlib.sha256(ascii((call.command, call.flags, call.words, programs, banner)).encode())
    digest.update(text)
    # Diagnostics and debug information depend on columns, comments and macros, which only the files themselves have.
    for path in dict.fromkeys((*read, *filter(os.path.isfile, files_named(words)))):
        with open(path, "rb", buffering=0) as file:
            digest.update(b"%a %d:" % (path, len(content := file.readall())))
        digest.update(content)
    return Inputs(digest.digest(), read)
