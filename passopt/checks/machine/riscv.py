"""RISC-V instructions, as operations."""

import re
from functools import cache, lru_cache, partial

from passopt.checks.machine import operations as op
from passopt.checks.machine.operations import FLAGS, SP, ZERO, InstructionSet, Memory, Operation, Operations, number

RISCV_CALLS = (18, 19)  # these relocations stand on the first of two instructions
RISCV_UPPER_HALVES = (23, 26)  # these stand on instructions that the linker may take out
RISCV_RELAX = 51

_REGISTER = re.compile(r"\b(?:f?[ast]\d+|v\d+|zero|ra|sp|gp|tp)\b")
_BRANCHES = re.compile(r"b(eq|ne|lt|ge|gt|le)[uz]?")
_STORES = re.compile(r"f?s[bhwdq]|vs\w+\.v")
_SELECTS = re.compile(r"s(lt|gt|eqz|nez)\w*|(min|max)u?|czero\.\w+")
_WIDTHS = {"b": 1, "h": 2, "w": 4, "d": 8, "q": 16}


def _push_or_pop(word: int, name: str, text: str) -> Operations:
    saved = [int(index) for index in re.findall(r"s(\d+)", text)]
    registers = ["ra", *(f"s{index}" for index in range(max(saved, default=-1) + 1))]
    amount = number(text.rpartition(" ")[2]) or 0
    places = [(each, Memory(SP, max(0, amount) - word * n)) for n, each in enumerate(reversed(registers), 1)]
    return (
        *(op.Store(each, place, word) if amount < 0 else op.Load(each, place, word) for each, place in places),
        op.Offset(SP, SP, amount),
        *([op.Constant("a0", 0)] if name.endswith("z") else []),
        *([op.Return()] if "ret" in name else []),
    )


def _arithmetic(name: str, to: str, sources: list[str], immediate: int | None) -> Operation:
    if name in ("li", "lui", "auipc"):
        return op.Constant(to, (immediate or 0) if name == "li" else (((immediate or 0) ^ 0x80000) - 0x80000) << 12)
    if name in ("mv", "addi", "addiw", "sext.w") or name.startswith("fmv"):
        return op.Offset(to, sources[0], immediate or 0)
    if name == "slli":
        return op.Shift(to, sources[0], immediate or 0)
    if name in ("add", "sub"):
        return op.Sum(to, sources[0], sources[1], 1 if name == "add" else -1)
    if (name, to) == ("andi", SP):
        return op.Offset(to, sources[0])
    return op.Compute((to,), tuple(sources))


@lru_cache(maxsize=1 << 16)
def _translate(word: int, name: str, text: str) -> Operations:
    name, registers, immediate = name.removeprefix("c."), _REGISTER.findall(text), number(text.rpartition(" ")[2])
    if name in ("ret", "mret", "sret") or (name, registers) == ("jr", ["t0"]):  # outlined code returns through t0
        return (op.Return(),)
    if name in ("unimp", "ebreak"):
        return (op.Trap(),)
    if name in ("j", "jr"):
        return (op.Jump(None if registers else immediate, tuple(registers) or ((name == "jr") * (ZERO,))),)
    if name in ("jal", "jalr"):
        return (op.FunctionCall(immediate if name == "jal" else None),)
    if _BRANCHES.fullmatch(name):
        return (op.Branch(tuple(registers), immediate),)
    if name.startswith(("cm.push", "cm.pop")):
        return _push_or_pop(word, name, text)
    if name.startswith("cm.mv"):
        pairs = zip(("a0", "a1"), registers, strict=True)
        return tuple(op.Offset(a, s) if name == "cm.mva01s" else op.Offset(s, a) for a, s in pairs)
    if not registers:
        return (op.Compute(("a0",), ()),) if name == "ecall" else ()
    if "(" in text:
        address = Memory(registers[-1], number(text.rpartition(" ")[2].partition("(")[0]) or 0)
        width = _WIDTHS.get(name.rstrip("u")[-1], word)
        if _STORES.fullmatch(name):
            return (op.Store(registers[0], address, width),)
        return () if registers[0] == ZERO else (op.Load(registers[0], address, width),)
    if registers[0] == ZERO or name in ("csrw", "csrs", "csrc"):
        return ()
    if _SELECTS.fullmatch(name):  # as other processors would have it
        return op.Compute((FLAGS,), tuple(registers[1:])), op.Compute((registers[0],), (FLAGS,))
    return (_arithmetic(name, registers[0], registers[1:], immediate),)


@cache
def riscv(word: int, doubles: bool) -> InstructionSet:
    """Return the instruction set for a register width. Compressed pushes share their encodings with `doubles`."""
    extensions = ("C", "A", "V", "FD", "ZBA", "ZBB", "ZBC", "ZBS", "ZBKB", "ZBKC", "ZBKX", *["ZCMP"] * (not doubles))
    return InstructionSet(
        capstone=("RISCV", f"RISCV{8 * word}", *(f"RISCV_{each}" for each in extensions)),
        translate=partial(_translate, word),
        word=word,
        arguments=(*(f"a{n}" for n in range(8)), *(f"fa{n}" for n in range(8))),
        integer_arguments=8,
        results=("a0", "a1", "fa0", "fa1"),
        preserved=frozenset(f"{kind}{n}" for kind in ("s", "fs") for n in range(12)),
        frame_pointers=frozenset({"s0"}),
        call_bytes=0,
        alike_relocations={17: 19, 18: 19, 25: 24, 28: 27, 32: 30},
    )
