"""Counters put into x86-64 assembly as clang writes it, so that the code that is counted is the code that ships."""

import re
from dataclasses import dataclass, field

# The linker puts the objects' counters end to end, and block_counts.c writes them out.
_COUNTERS = '\t.section passopt_counts,"awR",@nobits\n\t.p2align 3\n.Lpassopt_counts:\n\t.zero {bytes}\n'
_GUESSES = "\t.lcomm .Lpassopt_guesses,{bytes}\n"
# A function's jumps share a table of guesses, each from its own start. So no function changes another's cost.
_HISTORIES, _JUMP_SPACING = 1 << 16, 61
_UNCOUNTED = -1
_FUNCTION = re.compile(r'\t\.type\t"?(.+?)"?,@function')
_INSTRUCTION = re.compile(r"\t([a-z]\w*)\s*([^#]*)")
_CALLEE = re.compile(r"\*?([A-Za-z_][\w.$]*)(?:@PLT|@GOTPCREL\(%rip\))?")
_SETS_ALL_FLAGS = re.compile(r"(?:cmp|test|add|sub|and|or|xor|neg)[bwlq]|v?u?comis[sd]|retq")
_CONDITIONAL_JUMP = re.compile(r"j(n?(?:[abgl]e?|[eops]))")
_TAKES_A_LENGTH = frozenset({"memcpy", "memmove", "memset", "memcmp", "bcmp"})
_RETURNS_A_LENGTH = frozenset({"strlen", "wcslen"})


@dataclass(frozen=True)
class Instruction:
    """One line of AT&T assembly."""

    mnemonic: str
    operands: str

    @property
    def callee(self) -> str | None:
        """The function that a direct call or a jump names, if there is one."""
        named = _CALLEE.fullmatch(self.operands) if self.mnemonic.startswith(("call", "j")) else None
        return named[1] if named else None


@dataclass
class Block:
    """A run of instructions with one entry. The block after a conditional jump has no label, and may be empty."""

    function: str
    label: str = ""
    instructions: list[Instruction] = field(default_factory=list)
    counter: int = _UNCOUNTED
    misses: int | None = None  # the counter of wrong guesses, if it ends in a conditional jump
    lengths: list[int] = field(default_factory=list)  # counters of the bytes given to memcpy and its like


@dataclass(frozen=True)
class CountedAssembly:
    """Assembly with counters in it, and the blocks that they count."""

    text: str
    blocks: list[Block]
    counters: int


def _address(counter: int) -> str:
    return f".Lpassopt_counts+{8 * counter}(%rip)"


def _count_keeping_flags(counter: int) -> str:
    """Return code that adds 1 to a counter, and spoils neither the flags nor the 128 bytes below the stack pointer."""
    return (
        f"\tleaq -128(%rsp), %rsp\n\tpushq %rax\n\tmovq {_address(counter)}, %rax\n\tleaq 1(%rax), %rax\n"
        f"\tmovq %rax, {_address(counter)}\n\tpopq %rax\n\tleaq 128(%rsp), %rsp"
    )


def _guess_jump(condition: str, first: int, place: int) -> str:
    """Return a branch predictor that sets no flag. It guesses what the jump did after the same 16 outcomes before.

    The guess plus the outcome picks one of three counters, so the middle one has the misses. A fourth is the history.
    """
    history = _address(first + 3)
    return f"""\tleaq -128(%rsp), %rsp; pushq %rax; pushq %rcx; pushq %rdx
    movl $0, %edx; set{condition} %dl
    movzwl {history}, %eax; leal (%rdx,%rax,2), %ecx; movl %ecx, {history}
    leaq .Lpassopt_guesses+{place}(%rip), %rcx; leaq (%rcx,%rax), %rcx; movzbl (%rcx), %eax; movb %dl, (%rcx)
    leal (%rax,%rdx), %eax; leaq {_address(first)}, %rcx
    movq (%rcx,%rax,8), %rdx; leaq 1(%rdx), %rdx; movq %rdx, (%rcx,%rax,8)
    popq %rdx; popq %rcx; popq %rax; leaq 128(%rsp), %rsp"""


class _Rewriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.blocks: list[Block] = []
        self.counters = self.guess_bytes = 0
        self._block: Block | None = None  # None between functions
        self._start: int | None = None  # the blank line where the block's counter goes, if it finds no cheaper place
        self._in_inline_assembly = False

    def read(self, line: str) -> None:
        block = self._block
        if self._in_inline_assembly:
            self._in_inline_assembly = line.strip() != "#NO_APP"
            if block and (parts := _INSTRUCTION.match(line)):
                block.instructions.append(Instruction(parts[1], parts[2].strip()))
        elif function := _FUNCTION.match(line):
            self._begin(Block(function[1]))
        elif line.startswith(".Lfunc_end"):
            self._begin(None)
            self.guess_bytes += _HISTORIES
        elif block and line.startswith(".LBB"):
            self._begin(Block(block.function, line.partition(":")[0]))
        elif block and line.strip() == "#APP":
            self._in_inline_assembly = True
            self._reserve(block)
        elif block and (parts := _INSTRUCTION.match(line)):
            self._add(block, Instruction(parts[1], parts[2].strip()), line)
            return
        self.lines.append(line)

    def _add(self, block: Block, instruction: Instruction, line: str) -> None:
        if instruction.mnemonic != "endbr64":  # it must stay first
            self._reserve(block)
        if self._start is not None and _SETS_ALL_FLAGS.fullmatch(instruction.mnemonic):
            self.lines.append(f"\tincq {_address(block.counter)}")
            self._start = None
        callee = instruction.callee if instruction.mnemonic.startswith(("call", "jmp")) else None
        if callee in _TAKES_A_LENGTH:
            self._add_length(block, "%rdx")
        if conditional := _CONDITIONAL_JUMP.fullmatch(instruction.mnemonic):
            self.lines.append(_guess_jump(conditional[1], self.counters, self.guess_bytes))
            block.misses = self.counters + 1
            self.counters += 4
            self.guess_bytes += _JUMP_SPACING
        self.lines.append(line)
        if callee in _RETURNS_A_LENGTH and instruction.mnemonic.startswith("call"):
            self._add_length(block, "%rax")
        block.instructions.append(instruction)
        if instruction.mnemonic.startswith("j"):
            self._begin(after := Block(block.function))
            if conditional:
                self._reserve(after)

    def _add_length(self, block: Block, register: str) -> None:
        """Add `register` to a new counter. This may set flags, since none lives across a call."""
        block.lengths.append(self.counters)
        self.lines.append(f"\taddq {register}, {_address(self.counters)}")
        self.counters += 1

    def _reserve(self, block: Block) -> None:
        if block.counter == _UNCOUNTED:
            block.counter, self._start = self.counters, len(self.lines)
            self.counters += 1
            self.blocks.append(block)
            self.lines.append("")

    def _begin(self, block: Block | None) -> None:
        if self._block and self._start is not None:
            self.lines[self._start] = _count_keeping_flags(self._block.counter)
        self._block, self._start = block, None


def add_counters(assembly: str) -> CountedAssembly:
    rewriter = _Rewriter()
    for line in assembly.split("\n"):
        rewriter.read(line)
    storage = (_COUNTERS.format(bytes=8 * rewriter.counters), _GUESSES.format(bytes=rewriter.guess_bytes))
    return CountedAssembly("\n".join((*rewriter.lines, *storage)), rewriter.blocks, rewriter.counters)
