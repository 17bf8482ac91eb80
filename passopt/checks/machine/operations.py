"""The few operations that every instruction set is translated to. They keep where values flow, and little else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from passopt.objects.contents import Contents, Symbol

SP, FLAGS, ZERO, SCRATCH = "sp", "flags", "zero", "scratch"  # registers that every translation has
INDIRECT = "a pointer"  # stands for the callee of a call through one
ADDRESS = 1  # stands for any address, which reads as 0 until it is linked and must not pass for a zero


class Constant(NamedTuple):
    """Sets a register to a number."""

    to: str
    value: int


class Offset(NamedTuple):
    """Copies a register, plus a constant."""

    to: str
    source: str
    amount: int = 0


class Sum(NamedTuple):
    """Adds or subtracts two registers."""

    to: str
    first: str
    second: str
    sign: int = 1


class Shift(NamedTuple):
    """Shifts a register left, as small processors do to make a constant."""

    to: str
    source: str
    places: int


class Compute(NamedTuple):
    """Writes some function of the sources. With none, the value comes from outside the program."""

    to: tuple[str, ...]
    sources: tuple[str, ...]


class Memory(NamedTuple):
    """A memory operand: a base register, plus a constant, plus perhaps another register."""

    base: str
    offset: int = 0
    indexed_by: str | None = None


class Load(NamedTuple):
    """Reads `width` bytes into a register."""

    to: str
    address: Memory
    width: int
    popped: bool = False  # often only to give up a small frame, so it is no use of what the frame held


class Literal(NamedTuple):
    """Loads a word of Arm's literal pool, at this distance from the aligned program counter."""

    to: str
    distance: int


class Store(NamedTuple):
    """Writes `width` bytes of a register."""

    source: str
    address: Memory
    width: int


class Fill(NamedTuple):
    """Sets `items` of `width` bytes in one instruction."""

    pointer: str
    items: str
    width: int


class Predicated(NamedTuple):
    """One of two lists takes effect, as the flags say, with no branch."""

    condition: str
    then: tuple["Operation", ...]
    otherwise: tuple["Operation", ...]


class Branch(NamedTuple):
    """Jumps or goes on, depending on the sources."""

    sources: tuple[str, ...]
    target: int | str | None  # an address or a symbol. None skips the rest of the instruction


class Jump(NamedTuple):
    """Jumps whatever the flags say."""

    target: int | str | None  # None goes where the sources say
    sources: tuple[str, ...] = ()
    cases: tuple[int, ...] = ()  # where it may lead, if its table was read


class FunctionCall(NamedTuple):
    """Calls a function that may return."""

    target: int | str | None  # None is a call through a pointer


class Return(NamedTuple):
    """Returns to the caller."""


class Trap(NamedTuple):
    """Ends the path: nothing runs after it."""


Operation = (
    Constant
    | Offset
    | Sum
    | Shift
    | Compute
    | Load
    | Literal
    | Store
    | Fill
    | Predicated
    | Branch
    | Jump
    | FunctionCall
    | Return
    | Trap
)
Operations = tuple[Operation, ...]
# Given a function and a way to name its callees, it returns the operations and the instructions that begin with each.
FunctionReader = Callable[[Contents, Symbol, Callable[[str], str]], tuple[list[Operation], list[int]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class InstructionSet:
    """How to read one processor's code, and its calling convention."""

    capstone: tuple[str, ...] = ()  # the names of the disassembler's architecture and modes
    translate: Callable[[str, str], Operations] = lambda *_: ()  # from a mnemonic and its operands
    read_function: FunctionReader | None = None  # in their place, where an instruction means nothing by itself
    word: int
    arguments: tuple[str, ...]  # registers, the integer ones first
    integer_arguments: int
    results: tuple[str, ...]
    preserved: frozenset[str]  # across a call
    frame_pointers: frozenset[str]
    call_bytes: int  # of stack that a call itself takes
    alike_relocations: Mapping[int, int]  # kinds that ask nothing more of the linker than the one that they map to
    got_relocations: tuple[int, ...] = ()  # if any, the only kinds by which an indirect call names its callee


def number(text: str) -> int | None:
    """Return the value of an immediate operand, or None if `text` is not one."""
    try:
        return int(text.removeprefix("#"), 0)
    except ValueError:
        return 0 if text and not text.strip("#0.e+") else None
