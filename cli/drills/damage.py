"""Hypothesis strategies that damage a good document, text or run of bytes a little."""

import copy
import json
from typing import Any

from hypothesis import strategies as st

from passopt import catalogue

_PASSES = st.sampled_from([*catalogue.FUNCTION_PASSES, *sorted(catalogue.MODULE_PASSES), "internalize", "(", ""])
_ODD_NUMBERS = (0, -1, 2, 2**64, 1e308, 1e-300, float("nan"))
_ODD: list[object] = [None, True, *_ODD_NUMBERS, "always", "never", "speed", "\0", "\ud800", [], {}]
_VALUES = st.one_of(st.lists(_PASSES, max_size=5).map(",".join), st.sampled_from(_ODD), st.text(max_size=8))
_WORDS = [
    "",
    "-1",
    "1" * 5000,
    "1e999",
    "nan",
    "[",
    "[[a]]",
    "{}",
    '"',
    '"\\u0000"',
    '"~nobody/a"',
    "\r",
    "\ufeff",
    "é",
]


@st.composite
def damaged_json(draw: st.DrawFn, document: Any) -> str:
    """One value, at any depth, is replaced, removed or added to."""
    parent = document = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 3))):
            break
        parent = parent[key]
    way = draw(st.sampled_from(["replace", "extend", "remove"]))
    if way == "remove":
        del parent[key]
    elif way == "extend" and isinstance(parent[key], str):
        parent[key] += f",{draw(_PASSES)}"
    else:
        parent[key] = draw(_VALUES)
    return json.dumps(document)


@st.composite
def damaged_text(draw: st.DrawFn, text: str) -> bytes:
    """One word gives way to another of the text or to an odd one, or one line to another."""
    lines = [line.split(" ") for line in text.split("\n") if line]
    at = draw(st.integers(0, len(lines) - 1))
    other = draw(st.sampled_from(lines))
    if draw(st.integers(0, 3)):
        word = draw(st.sampled_from(other) | st.sampled_from(_WORDS))
        lines[at][-1 - draw(st.integers(0, len(lines[at]) - 1))] = word
    else:
        lines[at] = other
    return "\n".join(map(" ".join, lines)).encode()


@st.composite
def damaged_bytes(draw: st.DrawFn, content: bytes) -> bytes:
    """A byte is changed, or bytes are put in, or the rest is cut off. Both ends get more than their share."""
    at = draw(st.integers(-100, 100) | st.integers(0, len(content))) % len(content)
    changed = bytes([content[at] ^ draw(st.integers(1, 255))]) + content[at + 1 :]
    return content[:at] + draw(st.sampled_from([changed, changed, b"", draw(st.binary(max_size=6)) + content[at:]]))
