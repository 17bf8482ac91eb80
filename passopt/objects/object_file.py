"""An object file: its size, its symbols and its stack frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from passopt.objects.elf import FILE, FUNCTION, SECTION, Elf

DEFAULT_FRAME_GROWTH = 64  # bytes
MACHINE_OUTLINED = "OUTLINED_FUNCTION_"

_BINDINGS = {0: "STB_LOCAL", 1: "STB_GLOBAL", 2: "STB_WEAK"}
_VISIBILITIES = ("STV_DEFAULT", "STV_INTERNAL", "STV_HIDDEN", "STV_PROTECTED")


@dataclass(frozen=True)
class Symbol:
    size: int
    is_function: bool
    binding: str  # STB_LOCAL, STB_GLOBAL or STB_WEAK
    visibility: str
    address: tuple[int, int]  # section and offset


@dataclass(frozen=True)
class ObjectFile:
    content: bytes
    architecture: str  # as ELF names it, such as EM_ARM
    size: int  # allocated sections that take room in the file: text + data, as `size` prints them
    unshared_size: int  # less unwind data and the groups of which a linker keeps one copy
    defined: Mapping[str, Symbol]
    undefined: frozenset[str]
    frames: Mapping[str, int]  # bytes of stack, by function
    parsed: Elf | None = field(default=None, compare=False, repr=False)

    @property
    def elf(self) -> Elf:
        assert self.parsed, "only an object that was read has tables"
        return self.parsed

    @cached_property
    def functions(self) -> dict[str, int]:
        """Bytes of code, by name. An alias is no function of its own."""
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
        """A function that this object lacks was inlined into one of the others."""
        return self.frames.get(name, self._largest_frame) + growth


def read_object(content: bytes, frames: Mapping[str, int] | None = None) -> ObjectFile:
    elf = Elf(content)
    loaded = [section for section in elf.sections if section.loaded]
    named = [entry for entry in elf.symbols if entry.name and entry.kind not in (FILE, SECTION)]
    return ObjectFile(
        content=content,
        architecture=elf.machine,
        size=sum(section.size for section in loaded),
        unshared_size=sum(section.size for section in loaded if not section.in_group and section.name != ".eh_frame"),
        defined={
            entry.name: Symbol(
                size=entry.size,
                is_function=entry.kind == FUNCTION,
                binding=_BINDINGS.get(entry.binding, "STB_LOOS"),
                visibility=_VISIBILITIES[entry.visibility],
                address=(entry.section, entry.value),
            )
            for entry in named
            if entry.section
        },
        undefined=frozenset(entry.name for entry in named if not entry.section),
        frames=frames or {},
        parsed=elf,
    )
