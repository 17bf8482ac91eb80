"""Limits that a glance at a client's text can check, before LLVM spends time or stack on it."""

import re

import numpy as np

from env_service.limits import ServerLimits
from passopt.errors import LimitError

_STEPS = bytes.maketrans(b"([{)]}", b"\x01\x01\x01\xff\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{)]}"))
# A closing mark may be missing, or each opening one would be followed to the end of the input.
_IR_TEXT = re.compile(rb'"[^"]*+"?|;.*')
_SOURCE_TEXT = re.compile(rb""""(?>(?:[^"\\\n]++|\\.)*)"?|'(?:[^'\\\n]|\\.){1,8}'|//.*|/\*(?>(?:[^*]++|\*(?!/))*)""")
_CHUNK = 1 << 20


def _depth(text: bytes) -> int:
    steps, depth, deepest = np.frombuffer(text.translate(_STEPS, _NOT_BRACKETS), np.int8), 0, 0
    for start in range(0, len(steps), _CHUNK):
        depths = depth + steps[start : start + _CHUNK].cumsum(dtype=np.int64)
        depth, deepest = int(depths[-1]), max(deepest, int(depths.max()))
    return deepest


def check_nesting(text: bytes, is_ir: bool, limits: ServerLimits) -> None:
    """Brackets in strings and comments do not count."""
    if _depth(text) > limits.nesting and _depth((_IR_TEXT if is_ir else _SOURCE_TEXT).sub(b"", text)) > limits.nesting:
        raise LimitError(f"brackets are nested deeper than the limit of {limits.nesting}")


def check_functions(ir: bytes, limits: ServerLimits) -> None:
    """`ir` is text. The count is exact once LLVM has printed it."""
    if (count := ir.count(b"\ndefine ") + ir.startswith(b"define ")) > limits.functions:
        raise LimitError(f"{count} functions are past the limit of {limits.functions}")
