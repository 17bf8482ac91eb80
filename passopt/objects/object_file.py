"""An object file: its size, its symbols and its stack frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from passopt.errors import InputError
from passopt.objects.contents import UNDEFINED, Contents, Symbol
from passopt.objects.elf import Elf
from passopt.objects.wasm import Wasm

READERS: tuple[type[Contents], ...] = (Elf, Wasm)

DEFAULT_FRAME_GROWTH = 64  # bytes
MACHINE_OUTLINED = "OUTLINED_FUNCTION_"


@dataclass(frozen=True)
class ObjectFile:
    """An object or a linked image, with the measures that a search compares."""

    content: bytes
    architecture: str  # a value of Processor, or a name like them
    size: int  # allocated sections that take room in the file: text + data, as `size` prints them
    unshared_size: int  # less unwind data and the groups of which a linker keeps one copy
    defined: Mapping[str, Symbol]
    undefined: frozenset[str]
    frames: Mapping[str, int]  # bytes of stack, by function
    parsed: Contents | None = field(default=None, compare=False, repr=False)

    @property
    def contents(self) -> Contents:
        """The sections, symbols and relocations."""
        assert self.parsed, "only an object that was read has tables"
        return self.parsed

    @cached_property
    def functions(self) -> dict[str, int]:
        """The bytes of code of each function, less aliases and outlined code."""
        by_address: dict[tuple[int, int], str] = {}
        for name, symbol in self.defined.items():
            if not symbol.is_function or name.startswith(MACHINE_OUTLINED):
                continue
            if name in self.frames or symbol.address not in by_address:
                by_address[symbol.address] = name
        return {name: self.defined[name].size for name in by_address.values()}

    @cached_property
    def symbols(self) -> frozenset[str]:
        return self.undefined.union(self.defined)

    @cached_property
    def _largest_frame(self) -> int:
        return max(self.frames.values(), default=0)

    def frame_limit(self, name: str, growth: int) -> int:
        """Return the largest frame that `name` may have. One that this object lacks was inlined into another."""
        return self.frames.get(name, self._largest_frame) + growth


def read_contents(content: bytes) -> Contents:
    """Read a file with the reader for its format. Raises InputError if there is none."""
    for reader in READERS:
        if content.startswith(reader.MAGIC):
            return reader(content)
    formats = " or ".join(reader.__name__.upper() for reader in READERS)
    raise InputError(f"the compiler's output is not an {formats} object, which is all that passopt measures")


def read_object(content: bytes, frames: Mapping[str, int] | None = None) -> ObjectFile:
    """Read and measure a file, whose stack `frames` the compiler reported. Raises InputError."""
    contents = read_contents(content)
    loaded = [section for section in contents.sections if section.loaded]
    named = [symbol for symbol in contents.symbols if symbol.name and symbol.kind not in ("file", "section")]
    return ObjectFile(
        content=content,
        architecture=contents.processor,
        size=sum(section.size for section in loaded),
        unshared_size=sum(each.size for each in loaded if not each.in_group and each.role != "unwind table"),
        defined={symbol.name: symbol for symbol in named if symbol.section != UNDEFINED},
        undefined=frozenset(symbol.name for symbol in named if symbol.section == UNDEFINED),
        frames=frames or {},
        parsed=contents,
    )
