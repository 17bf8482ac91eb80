"""ELF objects: their size, their symbols, and whether one can stand in for another."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from passopt.errors import InputError

DEFAULT_FRAME_GROWTH = 64  # bytes


@dataclass(frozen=True)
class Symbol:
    size: int
    is_function: bool
    binding: str  # STB_LOCAL, STB_GLOBAL or STB_WEAK
    visibility: str
    address: tuple[int | str, int]  # section and offset


@dataclass(frozen=True)
class ObjectFile:
    content: bytes
    architecture: str  # as ELF names it, such as EM_ARM
    size: int  # allocated sections that take room in the file: text + data, as `size` prints them
    unshared_size: int  # less unwind data and the groups of which a linker keeps one copy
    defined: Mapping[str, Symbol]
    undefined: frozenset[str]
    frames: Mapping[str, int]  # bytes of stack, by function

    @cached_property
    def functions(self) -> dict[str, int]:
        """Bytes of code, by name. An alias is no function of its own."""
        by_address: dict[tuple[int | str, int], str] = {}
        for name, symbol in self.defined.items():
            if not symbol.is_function or name.startswith("OUTLINED_FUNCTION_"):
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
    try:
        elf = ELFFile(io.BytesIO(content))
        sections = list(elf.iter_sections())
    except ELFError as error:
        raise InputError("the compiler's output is not an ELF object, which is all that passopt measures") from error
    loaded = [s for s in sections if s["sh_flags"] & SH_FLAGS.SHF_ALLOC and s["sh_type"] != "SHT_NOBITS"]
    defined, undefined = {}, set()
    for table in sections:
        for symbol in table.iter_symbols() if isinstance(table, SymbolTableSection) else ():
            kind = symbol["st_info"]["type"]
            if not symbol.name or kind in ("STT_FILE", "STT_SECTION"):
                continue
            if symbol["st_shndx"] == "SHN_UNDEF":
                undefined.add(symbol.name)
            else:
                defined[symbol.name] = Symbol(
                    size=symbol["st_size"],
                    is_function=kind == "STT_FUNC",
                    binding=symbol["st_info"]["bind"],
                    visibility=symbol["st_other"]["visibility"],
                    address=(symbol["st_shndx"], symbol["st_value"]),
                )
    return ObjectFile(
        content=content,
        architecture=str(elf["e_machine"]),
        size=sum(section["sh_size"] for section in loaded),
        unshared_size=sum(
            s["sh_size"] for s in loaded if not s["sh_flags"] & SH_FLAGS.SHF_GROUP and s.name != ".eh_frame"
        ),
        defined=defined,
        undefined=frozenset(undefined),
        frames=frames or {},
    )


def grown_frames(candidate: ObjectFile, baseline: ObjectFile, growth: int) -> list[str]:
    return [name for name, frame in candidate.frames.items() if frame > baseline.frame_limit(name, growth)]


def objection(candidate: ObjectFile, baseline: ObjectFile, frame_growth: int = DEFAULT_FRAME_GROWTH) -> str | None:
    """Why `candidate` cannot replace `baseline` in every link, whatever its size. None if it can."""
    # Firmware may have no memcpy, and a C99 inline function may have no external definition.
    if needed := candidate.undefined - baseline.undefined:
        return f"it needs the symbol {min(needed)}, which the baseline does not"
    owners: dict[tuple[int | str, int], Symbol] = {}
    for name, old in baseline.defined.items():
        if old.binding == "STB_LOCAL":
            continue
        new = candidate.defined.get(name)
        if new is None or (new.binding, new.visibility) != (old.binding, old.visibility):
            return f"it changes the exported symbol {name}"
        if old.is_function and owners.setdefault(new.address, old).address != old.address:
            return f"it gives {name} the address of another function"
    for name in grown_frames(candidate, baseline, frame_growth):
        return f"it grows the stack frame of {name} by more than {frame_growth} bytes"
    return None
