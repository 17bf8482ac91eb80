"""x86 instructions, in Intel's syntax, as operations."""

import re
from functools import lru_cache, partial

from passopt.checks.machine import operations as op
from passopt.checks.machine.operations import (
    FLAGS,
    SCRATCH,
    SP,
    ZERO,
    InstructionSet,
    Memory,
    Operation,
    Operations,
    number,
)

_REGISTERS = {
    **{form.format(x): f"{x}x" for x in "abcd" for form in ("r{}x", "e{}x", "{}x", "{}l", "{}h")},
    **{form.format(x): x for x in ("si", "di", "bp", "sp") for form in ("r{}", "e{}", "{}", "{}l")},
    **{f"r{n}{size}": f"r{n}" for n in range(8, 32) for size in ("", "d", "w", "b")},
    **{f"{size}mm{n}": f"v{n}" for n in range(32) for size in "xyz"},
    **{f"k{n}": f"k{n}" for n in range(8)},
    **dict.fromkeys(("rip", "eip", "riz", "eiz"), ZERO),
}
_WIDTHS = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "tbyte": 10, "xmmword": 16, "ymmword": 32, "zmmword": 64}
_MEMORY = re.compile(r"(\w*).*?\[(.*)\]")
_BYTE = re.compile(r"byte|([abcd][lh]|[sd]il|bpl|r\d+b)\b")
_HIGH_BYTE = re.compile(r"[abcd]h\b")
_COPIES = re.compile(r"v?mov(abs|[sz]xd?|[au]p[sd]|dq[au]\d*|s[sd]|[dq]|lp[sd]|nt\w+)?")
_COMPARES = re.compile(r"cmp|test|bt|v?u?comis[sdh]|v?ptest|vtestp[sd]|k(or)?test.")
_WRITES_FLAGS = re.compile(
    r"add|ad[co]x?|sub|sbb|and|andn|or|xor|neg|inc|dec|i?mul|s[ah][lr]d?|r[oc][lr]|bs[fr]|bt[crs]|(lz|tz|pop)cnt"
    r"|bls\w+|bextr|bzhi|xadd|cmpxchg\w*"
)
_READS_FLAGS = ("cmov", "set", "adc", "adox", "sbb", "rcl", "rcr")
_OVERWRITES = re.compile(
    r"set\w+|cvt\w+|bs[fr]|(lz|tz|pop)cnt|pshuf[dlh]w?|pextr.|pmov\w+|movmskp.|sqrt..|movbe|rd\w+|in|k\w+|v(?!fn?m)\w+"
    r"|andn|s[ah][lr]x|rorx|bls\w+|bextr|bzhi"
)
_CLEARS = re.compile(r"v?p?xor(p[sd]|[dq])?|sub")
_NOTHING = re.compile(r"nop|endbr\d+|cdqe|cwde|cbw|prefetch\w+|vzeroupper|[lms]fence|pause|wait")
_X87 = "st"  # its stack counts as one register


def _address(inside: str) -> Memory:
    registers, offset = list[str](), 0
    for term in inside.replace(" - ", " + -").split(" + "):
        name, scaled, _ = term.partition("*")
        if name in _REGISTERS:
            registers += [ZERO] * (bool(scaled) and not registers) + [_REGISTERS[name]]
        else:
            offset += number(term) or 0
    base, index, *_ = (*(registers or [ZERO]), None, None)
    return Memory(str(base), offset, index)


def _arithmetic(name: str, to: str, others: list[str], immediate: int | None, wide: bool) -> list[Operation]:
    """Return what an instruction does to its first operand, once all of them are in registers."""
    flags: list[Operation] = [op.Compute((FLAGS,), (to,))] if _WRITES_FLAGS.fullmatch(name) else []
    if _COPIES.fullmatch(name) and len(others) < 2:
        return [op.Offset(to, others[0]) if others else op.Constant(to, immediate or 0)]
    if _COMPARES.fullmatch(name):
        return [op.Compute((FLAGS,), (to, *others))]
    if (_CLEARS.fullmatch(name) and others and len({to, *others}) == 1) or (name, immediate) == ("and", 0):
        return [op.Constant(to, 0), *flags]
    if name == "or" and immediate in (-1, 0xFFFFFFFF, 2**64 - 1):
        return [op.Constant(to, -1), *flags]
    if name in ("add", "sub", "inc", "dec"):
        sign = 1 if name in ("add", "inc") else -1
        amount = 1 if immediate is None else immediate
        return [op.Sum(to, to, others[0], sign) if others else op.Offset(to, to, sign * amount), *flags]
    if name == "xchg":
        return [op.Offset("swap", to), op.Offset(to, others[0]), op.Offset(others[0], "swap")]
    if name in ("mul", "imul", "div", "idiv") and not others and immediate is None:
        return [op.Compute(("ax", "dx", FLAGS), (to, "ax", *["dx"] * ("div" in name and wide)))]
    if name.startswith("cmpxchg"):
        return [op.Compute(("ax", FLAGS), (to, "ax")), op.Compute((to,), (to, *others))]
    if name == "xadd":
        return [op.Offset("swap", to), op.Sum(to, to, others[0]), op.Offset(others[0], "swap"), *flags]
    if name == "mulx":
        return [op.Compute((to, others[0]), (others[1], "dx"))]
    if name == "sbb" and others == [to]:
        return [op.Compute((to,), (FLAGS,))]
    if (name, to) == ("and", SP):
        return []
    overwrites = _OVERWRITES.fullmatch(name) or (name == "imul" and immediate is not None)
    sources = (*([] if overwrites else [to]), *others, *([FLAGS] if name.startswith(_READS_FLAGS) else []))
    return [op.Compute((to,), sources), *flags]


def _string(name: str, operands: str) -> Operations:
    width = _WIDTHS.get(operands.partition(" ")[0], 1)
    moved = (op.Compute(("di",), ("di",)), op.Constant("cx", 0))
    if "stos" in name:
        return op.Fill("di", "cx", width), *moved
    copy = op.Load(SCRATCH, Memory("si", 0, ZERO), width), op.Store(SCRATCH, Memory("di", 0, ZERO), width)
    return *copy, op.Compute(("si",), ("si",)), *moved


@lru_cache(maxsize=1 << 16)
def _translate(word: int, mnemonic: str, text: str) -> Operations:
    name = mnemonic.rpartition(" ")[2]
    if mnemonic.startswith("rep") and name != "ret" and "[" in text:
        return _string(name, text)
    if _NOTHING.fullmatch(name):
        return ()
    registers, memory, immediate = [], None, None
    for operand in text.split(", ") if text else ():
        if found := _MEMORY.match(operand):
            memory = _address(found[2]), _WIDTHS.get(found[1], word)
            registers.append(SCRATCH)
        elif (value := number(operand)) is not None:
            immediate = value
        else:
            registers.append(_REGISTERS.get(operand.partition(" ")[0], _X87))
    load: Operations = (op.Load(SCRATCH, *memory),) if memory else ()
    if name in ("ret", "iret", "iretd", "iretq", "retf"):
        return (op.Return(),)
    if name in ("ud1", "ud2", "int3"):
        return (op.Trap(),)
    if name == "call":
        return (op.FunctionCall(immediate),)
    if name == "jmp":
        return (*load, op.Jump(immediate, tuple(registers)))
    if name.startswith(("j", "loop")):
        return (op.Branch(("cx",) if "cx" in name or name[0] == "l" else (FLAGS,), immediate),)
    if name == "push":
        value_of: Operations = load if registers else (op.Constant(SCRATCH, immediate or 0),)
        return (*value_of, op.Offset(SP, SP, -word), op.Store((*registers, SCRATCH)[0], Memory(SP), word))
    if name == "pop":
        return op.Load(registers[0], Memory(SP), word, popped=True), op.Offset(SP, SP, word)
    if name == "leave":
        return op.Offset(SP, "bp", word), op.Load("bp", Memory(SP, -word), word)
    if name in ("cdq", "cqo", "cwd"):
        return (op.Compute(("dx",), ("ax",)),)
    if name in ("sahf", "lahf"):
        return (op.Compute((FLAGS,), ("ax",)) if name == "sahf" else op.Compute(("ax",), ("ax", FLAGS)),)
    if name.startswith("f"):
        if memory and name.startswith(("fst", "fist")):
            return (op.Store(_X87, *memory),)
        if name == "fnstsw":
            return (op.Offset("ax", FLAGS),)
        sources = (_X87, *registers, *[FLAGS] * name.startswith("fcmov"))
        return (*load, op.Compute((FLAGS,) if "com" in name else (_X87,), sources))
    if not registers:  # such as syscall and rdtsc
        return (op.Compute(("ax",), ()),)
    if name == "lea" and memory:
        base, offset, index = memory[0]
        return (op.Compute((registers[0],), (base, index)) if index else op.Offset(registers[0], base, offset),)
    effect = _arithmetic(name, registers[0], registers[1:], immediate, wide=not _BYTE.match(text))
    if _HIGH_BYTE.match(text) and not _COMPARES.fullmatch(name):  # the low byte of that register stays
        effect = [op.Offset("low", registers[0]), *effect, op.Compute((registers[0],), ("low", registers[0]))]
    if memory and registers[0] == SCRATCH and not _COMPARES.fullmatch(name) and "div" not in name and "mul" not in name:
        return (
            *(() if isinstance(effect[0], op.Constant | op.Offset) and effect[0][1] != SCRATCH else load),
            *effect,
            op.Store(SCRATCH, *memory),
        )
    return (*load, *effect)


X86_64 = InstructionSet(
    capstone=("X86", "64"),
    translate=partial(_translate, 8),
    word=8,
    arguments=("di", "si", "dx", "cx", "r8", "r9", *(f"v{n}" for n in range(8))),
    integer_arguments=6,
    results=("ax", "dx", "v0", "v1", _X87),
    preserved=frozenset({"bx", "bp", "r12", "r13", "r14", "r15"}),
    frame_pointers=frozenset({"bp"}),
    call_bytes=8,
    alike_relocations={4: 2, 11: 10, 41: 9, 42: 9},
    got_relocations=(9, 41, 42),
)
X86_32 = InstructionSet(
    capstone=("X86", "32"),
    translate=partial(_translate, 4),
    word=4,
    arguments=("cx", "dx", "ax"),  # of static functions
    integer_arguments=3,
    results=("ax", "dx", "v0", _X87),
    preserved=frozenset({"bx", "bp", "si", "di"}),
    frame_pointers=frozenset({"bp"}),
    call_bytes=4,
    alike_relocations={4: 2, 43: 3},
    got_relocations=(3, 43),
)
