"""Links that fail for their size: how to tell them from others, and how to get their image all the same."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from passopt.launcher.links.lld import Run, remapping

# With these, a failed ASSERT and sections that overlap are only warned of. A region that overflows is still an error.
LENIENT = ("--noinhibit-exec", "--no-fatal-warnings")
TOO_LARGE = re.compile(r"will not fit in region|range overlaps with|unable to move location counter")

_OVERFLOW = re.compile(r"will not fit in region '(.*)': overflowed by (\d+) bytes")
_ASSERTION = re.compile(rb'ASSERT\s*\([^"]*"([^"]*)"')
_COMMENT = rb"/\*.*?\*/|#[^\n]*"
_NAME = rb"\w[\w.$-]*"
_AFTER_NAME = rb" (?:\([^()]*\) )?: (?:ORIGIN|org|o) =".replace(b" ", rb"(?>(?:\s|%b)*)" % _COMMENT)
# A region's length is any expression, and ends where the next region starts. A comment is matched to be stepped over.
_REGION = re.compile(
    rb"(?<![\w*.])(?:%b|(?P<head>(?P<name>%b)%b(?>%b|[^}])*?\b(?:LENGTH|len|l)\s*=)"
    % (_COMMENT, _NAME, _AFTER_NAME, _COMMENT)
    + rb"(?P<length>(?>%b|[^}])*?)(?=\}|\Z|\b(?:INCLUDE\b|%b%b)))" % (_COMMENT, _NAME, _AFTER_NAME),
    re.DOTALL,
)
_BINARY = (b"\x7fELF", b"!<", b"BC\xc0\xde")
_SPARE_BYTES = 1 << 16  # so that a candidate which is larger than the baseline gets a size too


def _scripts(run: Run) -> Iterator[tuple[str, bytes]]:
    for path in filter(os.path.isfile, run.files_read):
        with open(path, "rb") as file:
            if not (start := file.read(4)).startswith(_BINARY):
                yield path, start + file.read()


def fails_for_size(run: Run) -> bool:
    """Return whether all of a run's errors may go away with less code: they are overflows, or a script's ASSERTs."""
    messages = (message for _, text in _scripts(run) for message in _ASSERTION.findall(text))
    assertions = {os.fsdecode(message).partition("\n")[0] for message in messages}
    return bool(run.errors) and all(TOO_LARGE.search(error) or error in assertions for error in run.errors)


def roomier(run: Run, folder: Path) -> list[str]:
    """Return options under which the regions that overflow in `run` are large enough. They need the new `folder`."""
    excess = {name: int(count) for name, count in sorted(_OVERFLOW.findall(run.messages), key=lambda x: int(x[1]))}

    def lengthened(found: re.Match[bytes]) -> bytes:
        if not (count := excess.get(os.fsdecode(found["name"] or b""))):
            return found[0]
        return b"%b %d + (%b\n) " % (found["head"], count + _SPARE_BYTES, found["length"])

    options = []
    for number, (path, text) in enumerate(_scripts(run) if excess else ()):
        if (longer := _REGION.sub(lengthened, text)) != text:
            folder.mkdir(exist_ok=True)
            (copy := folder / f"{number}.ld").write_bytes(longer)
            # lld lists what it has read by tidier paths than those that it remaps.
            options += [remapping(os.path.basename(path), copy, before) for before in ("", "*/")]
    return options
