"""An ELF file's sections, symbols and relocations, as plain tuples."""

import io
import struct
from functools import cached_property
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS, SHN_INDICES
from elftools.elf.elffile import ELFFile

from passopt.errors import InputError

FUNCTION, SECTION, FILE, INDIRECT_FUNCTION = 2, 3, 4, 10  # kinds of symbol
LOCAL, WEAK = 0, 2  # bindings
COMMON = -SHN_INDICES.SHN_COMMON


class Section(NamedTuple):
    name: str
    kind: str | int  # such as SHT_PROGBITS
    flags: int
    offset: int
    size: int
    alignment: int
    link: int
    info: int

    @property
    def loaded(self) -> bool:
        """Whether it is text or data, as `size` counts them."""
        return bool(self.flags & SH_FLAGS.SHF_ALLOC) and self.kind != "SHT_NOBITS"

    @property
    def in_ram(self) -> bool:
        return bool(self.flags & SH_FLAGS.SHF_ALLOC and self.flags & SH_FLAGS.SHF_WRITE)

    @property
    def is_code(self) -> bool:
        return bool(self.flags & SH_FLAGS.SHF_EXECINSTR)

    @property
    def in_group(self) -> bool:
        """Whether the linker may keep another file's copy in its place."""
        return bool(self.flags & SH_FLAGS.SHF_GROUP)


class Entry(NamedTuple):
    """One entry of a symbol table."""

    name: str
    kind: int
    binding: int
    visibility: int
    section: int  # 0 if undefined; a reserved index, such as that of absolute symbols, is negated
    value: int
    size: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: Entry
    addend: int  # 0 where the format keeps it in the section


class Elf:
    """Tables are unpacked in bulk, since pyelftools would take longer over their entries than LLVM took to compile."""

    def __init__(self, content: bytes) -> None:
        try:
            file = ELFFile(io.BytesIO(content))
            self.sections = [
                Section(each.name, *(each[f"sh_{key}"] for key in "type flags offset size addralign link info".split()))
                for each in file.iter_sections()
            ]
        except ELFError as error:
            raise InputError(
                "the compiler's output is not an ELF object, which is all that passopt measures"
            ) from error
        self.content, self.machine, self.flags = content, str(file["e_machine"]), int(file["e_flags"])
        self.word = file.elfclass // 8
        self.order = "<" if file.little_endian else ">"

    def data(self, section: Section) -> bytes:
        return self.content[section.offset : section.offset + section.size]

    @cached_property
    def tables(self) -> dict[int, list[Entry]]:
        """The symbol tables, by section."""
        kinds = ("SHT_SYMTAB", "SHT_DYNSYM")
        return {index: self._entries(index) for index, each in enumerate(self.sections) if each.kind in kinds}

    @cached_property
    def symbols(self) -> list[Entry]:
        return [entry for table in self.tables.values() for entry in table]

    def _entries(self, table: int) -> list[Entry]:
        section = self.sections[table]
        names = self.data(self.sections[section.link])
        if self.word == 8:
            rows = list(struct.iter_unpack(self.order + "IBBHQQ", self.data(section)))
        else:
            narrow = struct.iter_unpack(self.order + "IIIBBH", self.data(section))
            rows = [(name, info, other, index, value, size) for name, value, size, info, other, index in narrow]
        # Past 65,279 sections, a symbol's section stands in a table of its own.
        wide = b"".join(self.data(s) for s in self.sections if s.kind == "SHT_SYMTAB_SHNDX" and s.link == table)
        entries = []
        for number, (name, info, other, index, value, size) in enumerate(rows):
            if index == SHN_INDICES.SHN_XINDEX:
                (index,) = struct.unpack_from(self.order + "I", wide, 4 * number)
            elif index >= SHN_INDICES.SHN_LORESERVE:
                index = -index
            text = names[name : names.index(0, name)].decode(errors="replace")
            entries.append(Entry(text, info & 15, info >> 4, other & 3, index, value, size))
        return entries

    @cached_property
    def relocations(self) -> dict[int, list[Relocation]]:
        """Those of each loaded section, by offset."""
        found = {}
        layout, shift = ("QQq", 32) if self.word == 8 else ("IIi", 8)
        for section in self.sections:
            if section.kind in ("SHT_REL", "SHT_RELA") and self.sections[section.info].loaded:
                rows = struct.iter_unpack(self.order + layout[: 2 + (section.kind == "SHT_RELA")], self.data(section))
                symbols = self.tables[section.link]
                found[section.info] = [
                    Relocation(offset, info & ((1 << shift) - 1), symbols[info >> shift], sum(addend))
                    for offset, info, *addend in sorted(rows, key=lambda row: row[0])
                ]
        return found
