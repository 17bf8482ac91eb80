"""Estimating each function's cycles on x86-64: how often each machine block ran, times what a cost model says it takes.

A block takes as long as its busiest resource. A block that loops to itself also waits for the chain of results that
one turn hands to the next. Jumps cost more when taken, and much more when mispredicted. Caches are not modelled.
"""

import platform
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError, ToolchainError
from passopt.objects.contents import Processor
from passopt.tuning.block_assembly import Block, CountedAssembly, Instruction, add_counters
from passopt.tuning.program import FunctionId, LinkedProgram, Part, Profile, link
from passopt.tuning.running import Runner

_ISSUE_WIDTH = 4
_LOAD_LATENCY = 4
_TAKEN_JUMP, _MISPREDICTION = 0.3, 10.0  # fitted to timings of the kernels, each built in several ways
_INDIRECT_JUMP = 4.0
_BYTES_A_CYCLE = 24  # of memcpy and its like
_LIBRARY_CALL = 40.0
_LIGHT_CALLS = dict.fromkeys("memcpy memmove memset memcmp bcmp memchr strlen wcslen strcmp strncmp".split(), 8.0)
_LIGHT_CALLS |= dict.fromkeys("floor ceil trunc rint round floorf ceilf truncf rintf roundf".split(), 5.0)
_PARTS_REMEMBERED = 128
_SLOWDOWN = 5
_REFUSAL = "the blocks profiler counts x86-64 code only, not {}: use the callgrind or wall profiler"


class _Kind(NamedTuple):
    unit: str
    busy: float  # cycles for which it holds that unit
    latency: int
    slots: int = 1


_KINDS = {
    r"i?div[bwl]": _Kind("divider", 6, 11, 2),
    r"i?divq": _Kind("divider", 9, 15, 2),
    r"v?sqrt[sp]d": _Kind("divider", 8, 20),
    r"v?(sqrt|div)[sp][sd]": _Kind("divider", 4.5, 13),
    r"i?mul[bwlq]|mulx[lq]": _Kind("multiplier", 1, 3),
    r"v?(add|sub|min|max|cmp[a-z]*|u?comi)[sp][sd]": _Kind("vector adder", 0.5, 3),
    r"v?(mul[sp][sd]|pmul.*|pmadd.*)|vfn?m.*": _Kind("vector multiplier", 0.5, 3),
    r"v?cvt.*": _Kind("vector adder", 1, 4, 2),
    r"v?(pinsr|pextr|p?movmsk).*|v?movd": _Kind("transfer", 1, 3, 2),
    r"v?(p?shuf|p?unpck|pack|palignr|ps[lr][la]|perm|movlh|movhl).*": _Kind("shuffler", 0.5, 1),
    r"v?p?gather.*|bs[rf][wlq]|sh[lr]d[wlq]": _Kind("microcode", 3, 4, 6),
    r"rep|lock|xchg[bwlq]": _Kind("microcode", 20, 20),
    r"callq?|retq?": _Kind("branch", 2, 0, 2),
    r"j.*": _Kind("branch", 0.5, 0),
    r"(cmp|test)[bwlq]": _Kind("", 0, 1, 0),  # it fuses with the jump that follows
    r"v?mov([lq]|[au]p[sd]|dq[au])": _Kind("", 0, 0),
}
_OPERAND = re.compile(r"(?:[^,(]|\([^)]*\))+")
_REGISTER = re.compile(r"%(?:[xyz](mm\d+)|(r\d+)[dwb]?|[re]?([abcd])[xlh]|[re]?(si|di|bp|sp)l?)\b")
_ONLY_WRITES = re.compile(r"v.*|mov.*|lea.*|cvt.*|pshuf.*|set.*|pop.*|pextr.*|pmov.*|sqrt.*")
_ONLY_READS = re.compile(r"(cmp|test|push|bt)[bwlq]|v?u?comis[sd]|j.*|call.*")


@cache
def _kind(mnemonic: str) -> _Kind:
    return next((kind for names, kind in _KINDS.items() if re.fullmatch(names, mnemonic)), _Kind("", 0, 1))


def _registers(operands: Sequence[str]) -> list[str]:
    """Return the registers in `operands`, with one name for all the widths of each."""
    return ["".join(parts) for operand in operands for parts in _REGISTER.findall(operand)]


def _throughput(instructions: Sequence[Instruction]) -> float:
    busy: dict[str, float] = defaultdict(float)
    for instruction in instructions:
        kind, mnemonic = _kind(instruction.mnemonic), instruction.mnemonic
        busy[kind.unit] += kind.busy
        busy["issue"] += kind.slots / _ISSUE_WIDTH
        if mnemonic.startswith("push") or (instruction.operands.endswith(")") and not _ONLY_READS.fullmatch(mnemonic)):
            busy["store"] += 0.75
        elif mnemonic.startswith("pop") or ("(" in instruction.operands and not mnemonic.startswith("lea")):
            busy["load"] += 0.4
            busy["issue"] += (not kind.slots) / _ISSUE_WIDTH
    return max(busy.values(), default=0.0)


def _carried_latency(instructions: Sequence[Instruction]) -> float:
    """Return how many cycles later each turn of a loop has its last result than the turn before."""
    ready: dict[str, int] = defaultdict(int)
    before: dict[str, int] = {}
    for _ in range(3):
        before = dict(ready)
        for instruction in instructions:
            mnemonic, operands = instruction.mnemonic, _OPERAND.findall(instruction.operands)
            if not operands or "(" in operands[-1] or _ONLY_READS.fullmatch(mnemonic):
                continue
            zeroes = "xor" in mnemonic and len({operand.strip() for operand in operands}) == 1
            read = [] if zeroes else operands[:-1] if _ONLY_WRITES.fullmatch(mnemonic) else operands
            load = 0 if mnemonic.startswith("lea") else _LOAD_LATENCY
            waits = (ready[name] + load * ("(" in operand) for operand in read for name in _registers([operand]))
            done = max(waits, default=0) + _kind(mnemonic).latency
            ready.update(dict.fromkeys(_registers(operands[-1:]), done))
    return max((ready[name] - time for name, time in before.items()), default=0)


def _straight_cycles(block: Block, own_functions: Container[str]) -> float:
    cycles = _throughput(block.instructions)
    if block.label and block.instructions and block.instructions[-1].operands == block.label:
        cycles = max(cycles, _carried_latency(block.instructions))
    for instruction in block.instructions:
        if (callee := instruction.callee) and callee not in own_functions:
            cycles += _LIGHT_CALLS.get(callee, _LIBRARY_CALL)
        elif not callee and instruction.operands.startswith("*"):
            cycles += _INDIRECT_JUMP
    return cycles


def block_cycles(
    blocks: Sequence[Block], counts: Sequence[int], own_functions: Container[str]
) -> Iterator[tuple[str, float]]:
    """Yield the function and the cycles of each block that ran. Calls to any but `own_functions` are charged too."""
    for index, block in enumerate(blocks):
        if not (count := counts[block.counter]):
            continue
        cycles = count * _straight_cycles(block, own_functions)
        cycles += sum(counts[length] for length in block.lengths) / _BYTES_A_CYCLE
        if block.misses is not None:
            taken = max(0, count - counts[blocks[index + 1].counter])
            # A real predictor is never much worse than always guessing the usual way.
            cycles += taken * _TAKEN_JUMP + min(counts[block.misses], taken, count - taken) * _MISPREDICTION
        elif block.instructions and block.instructions[-1].mnemonic.startswith("jmp"):
            cycles += count * _TAKEN_JUMP
        yield block.function, cycles


class BlockCountProfiler:
    """Gives costs in estimated cycles. Library code is not counted: each call to it costs its caller an estimate."""

    name, noisy, short = "blocks", False, True

    def __init__(self, compiler: Compiler) -> None:
        if platform.machine() != "x86_64":
            raise ToolchainError(_REFUSAL.format(platform.machine()))
        self._compiler = compiler
        self._writer = run_compiler(compiler, ("-O2", "-fPIC"), Path(__file__).with_suffix(".c"), "c")[0]
        self._counted = lru_cache(_PARTS_REMEMBERED)(self._with_counters)  # most parts are the same in each candidate

    def profile(self, program: LinkedProgram, runner: Runner) -> Profile:
        objects, parts = zip(*map(self._counted, program.parts), strict=True)
        counts = self._run(program, objects, sum(part.counters for part in parts), runner)
        own_functions = {name for part in program.parts for name in part.object.defined}
        costs: dict[FunctionId, float] = defaultdict(float)
        for source, part in enumerate(parts):
            own, counts = counts[: part.counters], counts[part.counters :]
            for function, cycles in block_cycles(part.blocks, own, own_functions):
                costs[FunctionId(source, function)] += cycles
        return dict(costs)

    def _with_counters(self, part: Part) -> tuple[bytes, CountedAssembly]:
        """Return the object that counts the blocks of `part`, and the assembly that it was made from."""
        if part.object.architecture != Processor.X86_64:
            raise ToolchainError(_REFUSAL.format(part.object.architecture))
        plain = part.assembly().decode(errors="surrogateescape")
        if plain.lstrip().startswith(".intel_syntax"):
            raise InputError("the blocks profiler reads AT&T syntax only: leave out -masm=intel")
        counted = add_counters(plain)
        code = run_compiler(self._compiler, (), counted.text.encode(errors="surrogateescape"), "assembler")[0]
        return code, replace(counted, text="")  # the text is large, and no longer needed

    def _run(self, program: LinkedProgram, objects: Sequence[bytes], total: int, runner: Runner) -> list[int]:
        with link(program.workload, program.compiler, [*objects, self._writer]) as executable:
            (written := executable.with_name("counts")).touch()
            runner.run(executable, environment={"PASSOPT_COUNTS": str(written)}, slowdown=_SLOWDOWN)
            counts = np.fromfile(written, np.uint64)
        if not counts.size or counts.size % total:
            raise InputError(f"{program.workload.name} left no block counts: it must return from main or call exit")
        return list(counts.reshape(-1, total).sum(axis=0).tolist())  # a command may run the program many times
