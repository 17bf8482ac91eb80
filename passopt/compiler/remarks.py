"""What LLVM's optimisation remarks say that the inliner did."""

import os
import re

_INLINED = re.compile(
    r"^--- !Passed\n(?:[ \w].*\n)*?  - Callee: +(.*)\n(?:[ \w].*\n)*?  - Caller: +(.*)$", re.MULTILINE
)


def _unquoted(name: str) -> str:
    if name.startswith("'"):
        return name[1:-1].replace("''", "'")
    return re.sub(r'\\(["\\])', r"\1", name[1:-1]) if name.startswith('"') else name


def inlinings_in(record: bytes) -> set[tuple[str, str]]:
    """Return the callee and the caller of each inlining in a YAML record of the `inline` pass."""
    found = _INLINED.findall(record.decode(errors="replace"))
    return {(_unquoted(callee), _unquoted(caller)) for callee, caller in found}


def remark_flags(record: str | os.PathLike[str]) -> tuple[str, ...]:
    """Return flags that make clang write its inliner's remarks to `record`."""
    asking = ("-opt-record-file", os.fspath(record), "-opt-record-passes", "inline", "-opt-record-format", "yaml")
    return tuple(word for each in asking for word in ("-Xclang", each))
