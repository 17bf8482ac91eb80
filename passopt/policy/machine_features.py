"""What an advisor sees of a function's machine code."""

from collections import Counter
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from passopt.checks.machine.code import Code, Unreadable
from passopt.checks.machine.operations import (
    SP,
    Branch,
    Constant,
    FunctionCall,
    Jump,
    Load,
    Offset,
    Predicated,
    Return,
    Store,
)

# Bytes against operations show the wide instructions.
MACHINE_FEATURE_NAMES = (
    *("bytes", "operations", "frame", "spills", "reloads", "restores", "copies", "constants", "branches", "jumps"),
    *("predicated", "calls", "returns", "loads", "stores"),
)
FRAME, BRANCHES, PREDICATED = map(MACHINE_FEATURE_NAMES.index, ("frame", "branches", "predicated"))
_INSTRUCTION_BYTES, _CALL_BYTES = 2.7, 4  # on average, in Thumb-2 and compressed RISC-V
_COUNTED = (Constant, Branch, Jump, Predicated, FunctionCall, Return, Load, Store)


def machine_features(code: Code, name: str) -> NDArray[np.float32]:
    """Return the counts that MACHINE_FEATURE_NAMES names, or zeros if `code` has no such function that can be read."""
    with suppress(Unreadable, KeyError):
        operations, stack = code.function(name).operations, {SP, *code.instruction_set.frame_pointers}
        kinds = Counter(map(type, operations))
        reloads = Counter(each.popped for each in operations if type(each) is Load and each.address.base in stack)
        counts = (
            *(code.symbols[name].size, len(operations), code.object.frames.get(name, 0)),
            sum(type(each) is Store and each.address.base in stack for each in operations),
            *(reloads[False], reloads[True]),
            sum(type(each) is Offset and not each.amount for each in operations),
            *(kinds[kind] for kind in _COUNTED),
        )
        return np.array(counts, np.float32)
    return np.zeros(len(MACHINE_FEATURE_NAMES), np.float32)


def outlined_bytes(code: Code, name: str) -> float:
    """Return about how many bytes the machine outliner has taken out of a function."""
    with suppress(Unreadable, KeyError):
        function = code.function(name)
        pieces = [count for count, detour in zip(function.instructions, function.detours, strict=False) if detour]
        return sum(max(0, _INSTRUCTION_BYTES * count - _CALL_BYTES) for count in pieces)
    return 0.0
