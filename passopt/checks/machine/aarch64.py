"""AArch64 instructions, as operations."""

import re
from functools import lru_cache

from passopt.checks.machine import operations as op
from passopt.checks.machine.operations import FLAGS, SP, ZERO, InstructionSet, Memory, Operation, Operations, number

_REGISTER = re.compile(r"\b(?:[wxbhsdqvzp]\d+|[wx]zr|w?sp|fp|lr)\b")
_NAMED = {"wzr": ZERO, "xzr": ZERO, "sp": SP, "wsp": SP, "fp": "x29", "lr": "x30"}
_WIDTHS = {"b": 1, "h": 2, "w": 4, "s": 4, "q": 16, "v": 16, "z": 16}
_COMPARES = ("cmp", "cmn", "tst", "fcmp", "fcmpe", "ccmp", "ccmn", "fccmp", "fccmpe", "ptest")
_READS_FLAGS = ("cs", "cin", "cneg", "fcsel", "adc", "sbc", "ngc", "ccm", "fccm")
_SETS_FLAGS = re.compile(r"(add|sub|and|bic|adc|sbc|neg|ngc)s|while\w+")
_READS_DESTINATION = re.compile(
    r"movk|bf(i|xil|c|m)|[fsu]?ml[as]l?2?|b(sl|it|if)|ins|s[lr]i|[su]r?sra|\w+n2|tbx|[su](dot|abal?2?|adalp)"
    r"|(inc|dec)[bhwdp]|aes[de]|sha(1|256|512)[chmps]\w*"
)
_NOTHING = re.compile(r"nop|hint|bti|(pac|aut)\w+|d[ms]b|isb|prfu?m|msr|yield|wf[ie]|sevl?|clrex")


def _names(text: str) -> list[str]:
    return [
        _NAMED.get(each) or {"w": "x", "x": "x", "p": "p"}.get(each[0], "v") + each[1:]
        for each in _REGISTER.findall(text)
    ]


def _access(name: str, text: str) -> Operations:
    head, _, rest = text.rpartition("[")
    inside, _, after = rest.partition("]")
    registers, (base, *index) = _names(head), _names(inside)
    offset = 0 if index else number(inside.rpartition(", ")[2]) or 0
    size = "w" if name.endswith("sw") else name[-1] if name[-1] in "bh" else head.lstrip("{ ")[0]
    width, loading = _WIDTHS.get(size, 8), not name.startswith("st")
    done: list[Operation] = [op.Offset("base", base)]  # a load may overwrite its own base
    if re.fullmatch(r"stl?x[rp][bh]?", name):
        done.append(op.Compute((registers.pop(0),), ()))
    for position, register in enumerate(registers):
        place = Memory("base", offset + width * position, *index[:1])
        done.append(op.Load(register, place, width) if loading else op.Store(register, place, width))
    if after:
        stride = _names(after)
        done.append(op.Sum(base, base, stride[0]) if stride else op.Offset(base, base, number(after[2:]) or offset))
    return tuple(done)


def _arithmetic(name: str, to: str, sources: tuple[str, ...], text: str) -> Operation:
    operands = text.split(", ")
    shifted = operands[-1] == "lsl #12" and operands[-2].startswith("#")
    immediate = number(operands[-1 - shifted])
    if name in ("mov", "movi", "mvni", "fmov", "adr", "adrp") and not sources:
        return op.Constant(to, 1 if immediate is None or name == "mvni" else immediate)
    if name in ("mov", "fmov") and "[" not in operands[0]:
        return op.Offset(to, sources[0])
    if name in ("add", "sub") and len(operands) == 3 + shifted:
        sign = 1 if name == "add" else -1
        if immediate is None:
            return op.Sum(to, sources[0], sources[-1], sign)
        return op.Offset(to, sources[0], sign * immediate << 12 * shifted)
    if (name, to) == ("and", SP):
        return op.Offset(to, sources[0])
    in_place = _READS_DESTINATION.fullmatch(name) or "[" in operands[0] or (name in ("orr", "bic") and not sources)
    kept = (to,) if in_place else ()
    return op.Compute((to,), (*sources, *kept, *((FLAGS,) if name.startswith(_READS_FLAGS) else ())))


@lru_cache(maxsize=1 << 16)
def _translate(name: str, text: str) -> Operations:
    registers, target = _names(text), number(text.rpartition(" ")[2])
    if _NOTHING.fullmatch(name):
        return ()
    if name.startswith(("ret", "eret")):
        return (op.Return(),)
    if name in ("brk", "udf"):
        return (op.Trap(),)
    if name == "b" or name.startswith("br"):
        return (op.Jump(target, tuple(registers)),)
    if name == "bl" or name.startswith("blr"):
        return (op.FunctionCall(target),)
    if name.startswith(("b.", "bc.", "cb", "tbz", "tbnz")):
        return (op.Branch(tuple(registers) or (FLAGS,), target),)
    if not registers:  # such as svc
        return (op.Compute(("x0",), ()),)
    if name.startswith(("ld", "st", "cas", "swp")) and ", [" in text:
        return _access(name, text)
    if name in _COMPARES:
        return (op.Compute((FLAGS,), (*registers, *((FLAGS,) if name.startswith(_READS_FLAGS) else ()))),)
    to, *sources = registers
    if _SETS_FLAGS.fullmatch(name):
        result = _arithmetic(name[:-1], "result", tuple(sources), text)
        return (result, op.Compute((FLAGS,), ("result",)), *([op.Offset(to, "result")] if to != ZERO else []))
    return (_arithmetic(name, to, tuple(sources), text),)


AARCH64 = InstructionSet(
    capstone=("AARCH64",),
    translate=_translate,
    word=8,
    arguments=(*(f"x{n}" for n in range(9)), *(f"v{n}" for n in range(8))),
    integer_arguments=9,
    results=("x0", "x1", *(f"v{n}" for n in range(4))),
    preserved=frozenset({*(f"x{n}" for n in range(19, 30)), *(f"v{n}" for n in range(8, 16))}),
    frame_pointers=frozenset({"x29"}),
    call_bytes=0,
    alike_relocations={282: 283, **dict.fromkeys((278, 284, 285, 286, 299), 277)},
)
