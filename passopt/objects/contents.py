"""What an object file holds, whatever its format: sections, symbols and relocations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar, Literal, NamedTuple

Binding = Literal["local", "global", "weak", "unique"]
# A mark says that data, or code again, begins at its place among a section's code.
SymbolKind = Literal["label", "data", "function", "indirect function", "section", "file", "data mark", "code mark"]
# An unwind table has DWARF's entries for many functions. An unwind index belongs to the one section that it describes.
SectionRole = Literal["", "note", "unwind table", "unwind index"]

UNDEFINED, COMMON, ABSOLUTE = 0, -1, -2  # in the place of a symbol's section; real sections count from 1


class Processor(StrEnum):
    """The processors whose code passopt checks. Policies and corpora store the values, so they never change."""

    X86_64 = "EM_X86_64"
    X86_32 = "EM_386"
    ARM = "EM_ARM"
    AARCH64 = "EM_AARCH64"
    RISCV = "EM_RISCV"
    WASM32 = "wasm32"


class Section(NamedTuple):
    """A run of bytes that a linker keeps, drops and places as one."""

    name: str
    offset: int  # in the file
    address: int  # in a linked image
    size: int
    alignment: int
    loaded: bool  # it is text or data, as `size` counts them
    in_ram: bool
    is_code: bool
    in_group: bool  # the linker may keep another file's copy in its place
    merged: bool  # the linker may share its equal strings or constants
    retained: bool  # the linker keeps it though nothing refers to it
    role: SectionRole
    describes: int  # the section that an unwind index belongs to
    flags: int  # the format's own, good only for telling whether two sections agree
    slack: int = 0  # further bytes that it takes unless the link or a later tool squeezes them out


class Symbol(NamedTuple):
    """A name that an object defines or needs."""

    name: str
    kind: SymbolKind = "label"
    binding: Binding = "local"
    visibility: str = "default"  # or internal, hidden or protected
    section: int = UNDEFINED
    value: int = 0  # the offset in its section, or the address in a linked image
    size: int = 0

    @property
    def is_function(self) -> bool:
        return self.kind == "function"

    @property
    def address(self) -> tuple[int, int]:
        """The section and the value, which aliases share."""
        return self.section, self.value


class Relocation(NamedTuple):
    """A place in a section that the linker fills in from a symbol."""

    offset: int
    kind: int  # as the processor's ABI numbers them
    symbol: Symbol
    addend: int  # 0 where the format keeps it in the section


class Contents(ABC):
    """One object or linked image. Each format has a subclass, whose constructor raises InputError on a damaged file."""

    MAGIC: ClassVar[bytes]  # the first bytes of every file in the format

    processor: str  # a value of Processor, or a name like them
    word: int  # bytes in an address
    little_endian: bool
    is_linked: bool  # it is a program or a shared library
    is_position_independent: bool = False  # it is linked, and may be loaded at any address
    sections: list[Section]  # the first is empty, and stands for UNDEFINED
    extensions: frozenset[str] = frozenset()  # "c" and "zcmp" of RISC-V, which change how its code is read and linked
    unreadable: str = ""  # a part of the file that the checks need and the reader cannot give
    # What the format tells a linker or a host beyond symbols, in words, each with the symbol concerned and its details.
    interface: Mapping[str, tuple[str, object]] = {}

    def __init__(self, content: bytes) -> None:
        self.content = content

    def data(self, section: Section) -> bytes:
        """Return the bytes of a section that takes room in the file."""
        return self.content[section.offset : section.offset + section.size]

    def changes_from(self, other: "Contents") -> list[str]:
        """Return the parts of `interface` in which two files differ."""
        ours, theirs = self.interface, other.interface
        return sorted(part for part in ours.keys() | theirs.keys() if ours.get(part) != theirs.get(part))

    @property
    def exports(self) -> frozenset[tuple[str, Binding, str]]:
        """The name, binding and visibility of each symbol that a linked image offers to the dynamic loader."""
        return frozenset()

    @property
    @abstractmethod
    def symbols(self) -> list[Symbol]:
        """Every symbol, in the file's order."""

    @property
    @abstractmethod
    def relocations(self) -> dict[int, list[Relocation]]:
        """The relocations of each loaded section, sorted by offset."""
