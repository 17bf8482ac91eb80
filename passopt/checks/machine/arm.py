"""Arm and Thumb instructions, as operations."""

import re
from dataclasses import replace
from functools import lru_cache

from passopt.checks.machine import operations as op
from passopt.checks.machine.operations import FLAGS, SP, ZERO, InstructionSet, Memory, Operation, Operations, number

_REGISTER = re.compile(r"\b(?:[rsdq]\d+|sp|lr|pc|zr)\b")
_CONDITION = re.compile(r"(.+)(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)")
_OPPOSITES = {"ne": "eq", "lo": "hs", "pl": "mi", "vc": "vs", "ls": "hi", "lt": "ge", "le": "gt"}
_ENDS_LIKE_A_CONDITION = re.compile(
    r"teq|svc|hvc|mls|movs|lsls|(sm|um)?mul[l]?s|(smlal|umlal)s|(adc|sbc|rsc|bic)s|hlt|smmls|[dw]ls"
    r"|v(n?mls|a?c(eq|ge|gt|le|lt|ls)|sel..|\w*(ll|vl|ul)t)"
)
_SETS_FLAGS = re.compile(r"(mov|mvn|add|adc|sub|sbc|rsb|rsc|and|orr|orn|eor|bic|ls[lr]|asr|ror|rrx|mul|mla|[su]m\wl+)s")
_ACCESS = re.compile(r"(v?ldr|lda|v?str|stl)(ex)?(s?b|s?h|d|w)?t?")
_MULTIPLE = re.compile(r"v?(push|pop|ldm|stm)(ia|db|ib|da)?|v(ld|st)[1-4]")
_READS_FLAGS = ("adc", "sbc", "rsc", "rrx", "csel", "csi", "csn", "cset", "cinc", "cinv", "cneg", "vsel", "sel")
_READS_DESTINATION = re.compile(r"movt|bf[ic]|[su]m(lal|aal)\w*|vn?ml[as]|vfn?m[as]|vb(sl|it|if)|vins|vs[lr]i|vr?sra")
_TWO_OPERANDS = re.compile(r"add|adc|sub|sbc|and|orr|eor|bic|ls[lr]|asr|ror|mul|vorr|vbic")
_TWO_RESULTS = re.compile(r"[su]m(ull|lal|aal)\w*|(ls[lr]|asr)l")
_NOTHING = re.compile(
    r"it[te]*|nop|d[ms]b|isb|pl[di]w?|cpsi[de]|wf[ie]|sev|yield|bti|pac\w*|aut\w*|msr|vmsr|clrex|bkpt"
)


def _parts(register: str) -> tuple[str, ...]:
    """Return the 32-bit registers that a register overlaps."""
    if register[0] in "dq":
        count = 2 if register[0] == "d" else 4
        return tuple(f"s{int(register[1:]) * count + part}" for part in range(count))
    return (ZERO if register == "zr" else register,)


def _flat(registers: list[str]) -> tuple[str, ...]:
    return tuple(part for register in registers for part in _parts(register))


def _transfers(
    loading: bool, registers: tuple[str, ...], address: Memory, width: int, popped: bool = False
) -> list[Operation]:
    places = [(name, Memory("base", address.offset + 4 * n, address.indexed_by)) for n, name in enumerate(registers)]
    return [
        op.Offset("base", address.base),  # a load may overwrite its own base
        *(op.Load(name, place, width, popped) if loading else op.Store(name, place, width) for name, place in places),
    ]


def _access(name: str, kind: str, text: str) -> Operations:
    head, _, rest = text.partition("[")
    inside, _, after = rest.partition("]")
    registers, (base, *index) = _flat(_REGISTER.findall(head)), _REGISTER.findall(inside)
    offset = 0 if index else number(inside.rpartition(", ")[2]) or 0
    if base == "pc" and not index:
        return tuple(op.Literal(each, offset + 4 * n) for n, each in enumerate(registers))
    status: list[Operation] = [op.Compute(registers[:1], ())] if "ex" in name and "st" in name else []
    width = {"b": 1, "h": 2}.get(kind[-1:], 4)
    done, address = list[Operation](), Memory(base, offset, *index[:1])
    if index and inside == f"{base}, {index[0]}":  # Thumb-1 keeps all but the smallest offsets in a register
        done, address = [op.Sum("base", base, index[0])], Memory("base")
    done += _transfers("ld" in name, registers[len(status) :], address, width) + status
    if after == "!":
        done.append(op.Sum(base, base, index[0]) if index else op.Offset(base, base, offset))
    elif after:
        stride = _REGISTER.findall(after)
        done.append(op.Sum(base, base, stride[0]) if stride else op.Offset(base, base, number(after[2:]) or 0))
    if "pc" in registers and "ld" in name:
        done.append(op.Return() if base == SP else op.Jump(None, ("pc",)))
    return tuple(done)


def _multiple(name: str, text: str) -> Operations:
    before, _, rest = text.partition("{")
    listed, _, after = rest.partition("}")
    registers, stack = _flat(_REGISTER.findall(listed)), name.endswith(("push", "pop"))
    base, loading = SP if stack else _REGISTER.findall(before + after)[0], "pop" in name or "ld" in name
    size = 4 * len(registers) * (-1 if name.endswith(("push", "db", "da")) else 1)
    done = _transfers(loading, registers, Memory(base, min(0, size) + 4 * name.endswith(("ib", "da"))), 4, stack)
    if stride := _REGISTER.findall(after.partition("]")[2]):
        done.append(op.Sum(base, base, stride[0]))
    elif stack or "!" in text:
        done.append(op.Offset(base, base, size))
    return (*done, *([op.Return()] if loading and "pc" in registers else []))


def _arithmetic(name: str, registers: list[str], text: str) -> Operations:
    operands = text.split(", ")
    immediate, to, sources = number(operands[-1]), _parts(registers[0]), _flat(registers[1:])
    if name in ("cmp", "cmn", "tst", "teq"):
        return (op.Compute((FLAGS,), to + sources),)
    if name in ("vcmp", "vcmpe"):
        return (op.Compute(("fpscr",), to + sources),)
    if to == ("pc",):
        return (op.Return() if sources == ("lr",) else op.Jump(None, sources),)
    if name in ("mov", "movw", "mvn", "adr", "vmov") and not sources:
        value = ~(immediate or 0) if name == "mvn" else 1 if immediate is None else immediate
        return tuple(op.Constant(each, value) for each in to)
    if name in ("mov", "vmov") and len(operands) == 2 and len(to) == len(sources):
        return tuple(map(op.Offset, to, sources))
    if name == "lsl" and immediate is not None and sources:
        return (op.Shift(to[0], sources[0], immediate),)
    if name in ("bic", "bfc") and to == (SP,):
        return ()
    if len(operands) == 2 and _TWO_OPERANDS.fullmatch(name):
        sources = to + sources
    if name in ("add", "addw", "sub", "subw") and len(operands) < 4 and " " not in operands[-1]:
        sign = 1 if name.startswith("add") else -1
        return (
            op.Sum(to[0], sources[0], sources[-1], sign)
            if immediate is None
            else op.Offset(to[0], sources[0], sign * immediate),
        )
    if _TWO_RESULTS.fullmatch(name) or (name == "vmov" and len(registers) > 2 and registers[0][0] != "d"):
        to, sources = _flat(registers[:2]), _flat(registers[0 if name[0] in "la" else 2 :])
    if _READS_DESTINATION.fullmatch(name) or "[" in operands[0]:
        sources += to
    return (op.Compute(to, sources + ((FLAGS,) if name.startswith(_READS_FLAGS) or operands[-1] == "rrx" else ())),)


def _unconditional(name: str, text: str) -> Operations:
    registers, target = _REGISTER.findall(text), number(text.rpartition(" ")[2])
    if _NOTHING.fullmatch(name):
        return ()
    if name == "b" or (name == "le" and not registers):
        return (op.Jump(target),)
    if name in ("bl", "blx", "blxns"):
        return (op.FunctionCall(target),)
    if name in ("bx", "bxns"):
        return (op.Return() if registers == ["lr"] else op.Jump(None, tuple(registers)),)
    if name in ("cbz", "cbnz", "le", "letp", "wls", "wlstp"):
        return (*([op.Offset("lr", registers[1])] if name[0] == "w" else []), op.Branch(tuple(registers[-1:]), target))
    if name in ("tbb", "tbh"):
        return (op.Jump(None, tuple(registers[1:])),)
    if name in ("udf", "trap"):
        return (op.Trap(),)
    if name == "vmrs" and not registers:
        return (op.Offset(FLAGS, "fpscr"),)
    if not registers:  # such as svc
        return (op.Compute(("r0",), ()),)
    if (found := _ACCESS.fullmatch(name)) and "[" in text:
        return _access(name, found[3] or "", text)
    if _MULTIPLE.fullmatch(name):
        return _multiple(name, text)
    if _SETS_FLAGS.fullmatch(name):
        return (*_arithmetic(name[:-1], registers, text), op.Compute((FLAGS,), (registers[0],)))
    return _arithmetic(name, registers, text)


@lru_cache(maxsize=1 << 16)
def _translate(mnemonic: str, text: str) -> Operations:
    name = mnemonic.partition(".")[0]
    if _ENDS_LIKE_A_CONDITION.fullmatch(name) or not (conditional := _CONDITION.fullmatch(name)):
        return _unconditional(name, text)
    operations = _unconditional(conditional[1], text)
    if conditional[1] == "b":
        return (op.Branch((FLAGS,), number(text)),)
    if operations and isinstance(operations[-1], op.Jump | op.FunctionCall | op.Return | op.Trap):
        return (op.Branch((FLAGS,), None), *operations)
    if opposite := _OPPOSITES.get(conditional[2]):
        return (op.Predicated(opposite, (), operations),)
    return (op.Predicated(conditional[2], operations, ()),)


ARM = InstructionSet(
    capstone=("ARM", "V8"),
    translate=_translate,
    word=4,
    arguments=("r0", "r1", "r2", "r3", *(f"s{n}" for n in range(16))),
    integer_arguments=4,
    results=("r0", "r1", "r2", "r3", *(f"s{n}" for n in range(4))),
    preserved=frozenset({*(f"r{n}" for n in range(4, 12)), *(f"s{n}" for n in range(16, 32))}),
    frame_pointers=frozenset({"r7", "r11"}),
    call_bytes=0,
    alike_relocations={30: 10, 29: 28},
)
THUMB = replace(ARM, capstone=("ARM", "THUMB", "MCLASS", "V8"))
