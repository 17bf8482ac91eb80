"""All that a compilation reads, found by running the preprocessor alone."""

import codecs
import hashlib
import os
import re
import subprocess
from pathlib import Path

from msgspec import Struct

from passopt.launcher.calls import Call
from passopt.launcher.results import Stamp, stamp

# A hit would not write these files.
_OTHER_OUTPUTS = ("-MJ", "--serialize-diagnostics", "-ftime-", "-fproc-stat", "-save-stats", "-gen-cdb", "-Wa,")
# In the front end's command line: inputs that the preprocessor does not show.
_HIDDEN_INPUTS = re.compile(rb'[ "]-(include-pch|fmodules[ "]|fmodule-file|fprebuilt-module|no-integrated-as|ivfs)')
_ASSEMBLER_INPUTS = re.compile(rb'\.inc(bin|lude[\s\\"]*")')
_ENTERED_FILE = re.compile(rb'\n# 1 "([^\n]*)" 1')
_FRONT_END = re.compile(rb'^ "([^"\n]+)" -cc1 ', re.MULTILINE)


class Inputs(Struct, frozen=True):
    digest: bytes
    stamps: dict[bytes, Stamp]

    def unchanged(self) -> bool:
        return all(stamp(path) == old for path, old in self.stamps.items())


def _dependency_flags(call: Call) -> list[str]:
    """Without -c and -o, the preprocessor would name the dependency file and its target otherwise."""
    forwarded = any(flag.startswith(("-Wp,-MD,", "-Wp,-MMD,")) for flag in call.flags)
    if not (forwarded or "-MD" in call.flags or "-MMD" in call.flags):
        return []
    options = {flag[:3] for flag in call.flags}
    return [
        *([] if forwarded or "-MF" in options else ["-MF", f"{os.path.splitext(call.output)[0]}.d"]),
        *([] if options & {"-MT", "-MQ"} else ["-MQ", call.output]),
    ]


def preprocess(call: Call) -> Inputs | None:
    """Writes the dependency file as the compilation would. None if the result cannot be cached."""
    if any(flag.startswith(_OTHER_OUTPUTS) or flag in ("-v", "-P") for flag in call.flags):
        return None
    # -v shows the compiler's version and the flags as it expands them: -march=native, config files, CPATH.
    quiet = ("-w", "-Qunused-arguments", "-E", "-v", "-x", call.language, call.source, "-o", "-")
    command = [*call.command, *call.flags, *_dependency_flags(call), *quiet]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    text, banner = done.stdout, done.stderr
    if done.returncode or not text.startswith(b"# 1 ") or not (front_end := _FRONT_END.search(banner)):
        return None
    if _HIDDEN_INPUTS.search(banner) or _ASSEMBLER_INPUTS.search(text):
        return None
    if b"-debug-info-kind" not in banner:
        for kind in (b"debug", b"coverage"):
            banner = re.sub(rb'"-f%b-compilation-dir=[^"]*"|-f%b-compilation-dir=\S*' % (kind, kind), b"", banner)
    # Diagnostics and debug information depend on columns, comments and macros, which only the files themselves have.
    headers = [codecs.escape_decode(name)[0] for name in _ENTERED_FILE.findall(text)]
    named = [os.fsencode(flag.rpartition("=")[2]) for flag in call.flags if "=" in flag]
    files = [path for path in dict.fromkeys((os.fsencode(call.source), *headers, *named)) if os.path.isfile(path)]
    stamps = {path: stamp(path) for path in (*files, front_end[1])}
    digest = hashlib.sha256(repr((call.command, call.flags, call.words, stamps[front_end[1]])).encode())
    for part in (banner, text, *(Path(os.fsdecode(path)).read_bytes() for path in files)):
        digest.update(b"%d:" % len(part))
        digest.update(part)
    return Inputs(digest.digest(), stamps)
