"""The reader of ELF, and the only file that knows ELF's numbers, names and layout."""

import struct
from functools import cached_property
from typing import NamedTuple

from passopt.errors import InputError
from passopt.objects.contents import (
    ABSOLUTE,
    COMMON,
    Binding,
    Contents,
    Processor,
    Relocation,
    Section,
    SectionRole,
    Symbol,
    SymbolKind,
)

_ET_EXEC, _ET_DYN, _EF_RISCV_RVC = 2, 3, 1
_SHT_SYMTAB, _SHT_RELA, _SHT_NOTE, _SHT_NOBITS, _SHT_REL, _SHT_DYNSYM, _SHT_SYMTAB_SHNDX = 2, 4, 7, 8, 9, 11, 18
_SHT_CONSTRUCTORS, _SHT_CREL, _SHT_ARM_EXIDX = (14, 15, 16), 0x40000014, 0x70000001
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR, _SHF_MERGE, _SHF_GROUP, _SHF_GNU_RETAIN = 1, 2, 4, 0x10, 0x200, 0x200000
_SHN_LORESERVE, _SHN_COMMON, _SHN_XINDEX = 0xFF00, 0xFFF2, 0xFFFF

_PROCESSORS = {
    3: Processor.X86_32,
    40: Processor.ARM,
    62: Processor.X86_64,
    183: Processor.AARCH64,
    243: Processor.RISCV,
}
_KINDS: dict[int, SymbolKind] = {0: "label", 2: "function", 3: "section", 4: "file", 10: "indirect function"}
_BINDINGS: dict[int, Binding] = {0: "local", 1: "global", 2: "weak"}
_VISIBILITIES = ("default", "internal", "hidden", "protected")


class _SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode(errors="replace")


def _processor(number: int) -> str:
    if number in _PROCESSORS:
        return _PROCESSORS[number].value
    from elftools.elf.enums import ENUM_E_MACHINE

    return next((name for name, each in ENUM_E_MACHINE.items() if each == number), str(number))


class Elf(Contents):
    """Every try's object is read, so tables are unpacked in bulk: pyelftools takes ten times as long."""

    MAGIC = b"\x7fELF"

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        try:
            self.word, self.little_endian = {1: 4, 2: 8}[content[4]], content[5] == 1
            file_header = self._layout("16xHH20xQI8xHH", "16xHH12xII8xHH")
            kind, machine, start, flags, count, names = file_header.unpack_from(content)
            layout = self._layout("IIQQQQIIQ8x", "9I4x")
            first = _SectionHeader(*layout.unpack_from(content, start))  # it has the numbers that 16 bits cannot hold
            count, names = count or first.size, first.link if names == _SHN_XINDEX else names
            self._headers = [
                _SectionHeader(*layout.unpack_from(content, start + layout.size * n)) for n in range(count)
            ]
            self.processor, self.is_linked = _processor(machine), kind in (_ET_EXEC, _ET_DYN)
            self.is_position_independent = kind == _ET_DYN
            table = self._bytes(self._headers[names])
            self.sections = [self._section(_string(table, each.name), each) for each in self._headers]
        except (LookupError, ValueError, OverflowError, struct.error) as error:
            raise InputError("the ELF file is damaged or cut short") from error
        if any(each.kind == _SHT_CREL for each in self._headers):
            self.unreadable = "compact relocations"
        if self.processor == Processor.RISCV:
            attributes = b"".join(self.data(each) for each in self.sections if each.name == ".riscv.attributes")
            present = {"c": flags & _EF_RISCV_RVC, "zcmp": b"_zcmp" in attributes}
            self.extensions = frozenset(filter(present.get, present))

    def _layout(self, wide: str, narrow: str) -> struct.Struct:
        return struct.Struct(("<" if self.little_endian else ">") + (wide if self.word == 8 else narrow))

    def _bytes(self, header: _SectionHeader) -> bytes:
        return self.content[header.offset : header.offset + header.size]

    def _section(self, name: str, header: _SectionHeader) -> Section:
        kind, flags = header.kind, header.flags
        role: SectionRole = "unwind table" if name == ".eh_frame" else "note" if kind == _SHT_NOTE else ""
        return Section(
            *(name, header.offset, header.address, header.size, header.alignment),
            loaded=bool(flags & _SHF_ALLOC) and kind != _SHT_NOBITS,
            in_ram=bool(flags & _SHF_ALLOC and flags & _SHF_WRITE),
            is_code=bool(flags & _SHF_EXECINSTR),
            in_group=bool(flags & _SHF_GROUP),
            merged=bool(flags & _SHF_MERGE),
            retained=bool(flags & _SHF_GNU_RETAIN) or kind in (*_SHT_CONSTRUCTORS, _SHT_NOTE),
            role="unwind index" if kind == _SHT_ARM_EXIDX and self.processor == Processor.ARM else role,
            describes=header.link,
            flags=flags,
        )

    @cached_property
    def _tables(self) -> dict[int, list[Symbol]]:
        return {n: self._table(n) for n, each in enumerate(self._headers) if each.kind in (_SHT_SYMTAB, _SHT_DYNSYM)}

    def _table(self, table: int) -> list[Symbol]:
        names = self._bytes(self._headers[self._headers[table].link])
        rows = list(self._layout("IBBHQQ", "IIIBBH").iter_unpack(self._bytes(self._headers[table])))
        if self.word == 4:
            rows = [(name, info, other, index, value, size) for name, value, size, info, other, index in rows]
        # Past 65,279 sections, a symbol's section stands in a table of its own.
        wide = b"".join(self._bytes(s) for s in self._headers if s.kind == _SHT_SYMTAB_SHNDX and s.link == table)
        has_marks, symbols = self.processor not in (Processor.X86_32, Processor.X86_64), []
        for number, (start, info, other, index, value, size) in enumerate(rows):
            if index == _SHN_XINDEX:
                (index,) = self._layout("I", "I").unpack_from(wide, 4 * number)
            elif index >= _SHN_LORESERVE:
                index = COMMON if index == _SHN_COMMON else ABSOLUTE
            name, kind, binding = (
                _string(names, start),
                _KINDS.get(info & 15, "data"),
                _BINDINGS.get(info >> 4, "unique"),
            )
            if has_marks and kind == "label" and name.startswith("$"):
                kind = "data mark" if name.startswith("$d") else "code mark"
            symbols.append(Symbol(name, kind, binding, _VISIBILITIES[other & 3], index, value, size))
        return symbols

    @cached_property
    def symbols(self) -> list[Symbol]:
        return [symbol for table in self._tables.values() for symbol in table]

    @property
    def exports(self) -> frozenset[tuple[str, Binding, str]]:
        dynamic = (table for index, table in self._tables.items() if self._headers[index].kind == _SHT_DYNSYM)
        return frozenset(
            (each.name, each.binding, each.visibility) for table in dynamic for each in table if each.section
        )

    @cached_property
    def relocations(self) -> dict[int, list[Relocation]]:
        found, shift = {}, 32 if self.word == 8 else 8
        layouts = {_SHT_REL: self._layout("QQ", "II"), _SHT_RELA: self._layout("QQq", "IIi")}
        for header in self._headers:
            if header.kind in layouts and self.sections[header.info].loaded:
                rows, symbols = layouts[header.kind].iter_unpack(self._bytes(header)), self._tables[header.link]
                found[header.info] = [
                    Relocation(offset, info & ((1 << shift) - 1), symbols[info >> shift], sum(addend))
                    for offset, info, *addend in sorted(rows, key=lambda row: row[0])
                ]
        return found
