"""The reader of WebAssembly, and the only file that knows the numbers of its linking convention.

The wasm-tools library decodes the module and its instructions. LLVM's custom sections are read with its cursor.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from passopt.errors import InputError
from passopt.objects.contents import ABSOLUTE, UNDEFINED, Binding, Contents, Processor, Relocation, Section, Symbol

if TYPE_CHECKING:
    from passopt.objects.wasm_module import Signature

_SEGMENT_INFO, _INIT_FUNCTIONS, _COMDATS, _SYMBOL_TABLE = 5, 6, 7, 8
_LINKING_VERSION = 2
_SYMBOL_KINDS = ("func", "data", "global", "section", "tag", "table")
_WEAK, _LOCAL, _HIDDEN, _UNDEFINED, _EXPORTED, _EXPLICIT_NAME, _NO_STRIP = 1, 2, 4, 0x10, 0x20, 0x40, 0x80
_THREAD_LOCAL, _ABSOLUTE = 0x100, 0x200
_STRINGS, _RETAIN = 1, 4  # flags of a data segment
_TYPE_INDEX = 6
_PADDED_BYTES = 5
# The relocations that fill in a padded number, with the bytes that it usually takes once the padding is gone.
_SHORT_BYTES = {**dict.fromkeys((0, 1, _TYPE_INDEX, 7, 10, 12, 20), 1), 3: 3, 4: 3, 11: 2, 21: 1}
_WITH_ADDEND = frozenset({3, 4, 5, 8, 9, 11, 21, 23})
_KNOWN_RELOCATIONS = _WITH_ADDEND.union(_SHORT_BYTES, (2, 13, 26))
# Other custom sections are the programmer's own, or the list of features.
_DESCRIBES_CODE = re.compile(r"(linking|name|producers|build_id)$|(reloc|dylink|metadata|llvm|)\.")
_PLAIN = Section("", 0, 0, 0, 1, False, False, False, False, False, False, "", 0, 0)


class Instruction(NamedTuple):
    """One instruction of a function, with the symbol that the linker fills into it, if any."""

    name: str
    immediates: list[int]
    symbol: Symbol | None


def _number_bytes(value: int) -> int:
    return max(1, -(-value.bit_length() // 7))


class Wasm(Contents):
    """In an object, each function and each data segment is a section, since wasm-ld keeps or drops each by itself.

    A function's bytes have each number that the linker fills in cut to its usual length, from five bytes. What was cut
    is the section's `slack`. A linked module has its own sections, of which all but the custom ones count.
    """

    MAGIC = b"\0asm"

    word, little_endian, processor = 4, True, Processor.WASM32.value

    def __init__(self, content: bytes) -> None:
        from passopt.objects.wasm_module import Damaged, Module

        super().__init__(content)
        self._symbols: list[Symbol] = []
        self._flags: list[tuple[str, int, int]] = []  # of each symbol, with its kind and its index among that kind
        self._relocations: dict[int, list[Relocation]] = {}
        self._filled: dict[int, list[tuple[int, Symbol]]] = defaultdict(list)  # by section: offsets in the file
        try:
            self._module = module = Module(content)
            self._first = len(module.imports["func"])  # the index of its own first function
            self.types, self.is_linked = module.types, "linking" not in module.custom
            self.is_position_independent = "dylink.0" in module.custom
            if len(module.signatures) != self._first + len(module.bodies):
                raise ValueError("its functions do not match their bodies")
            if any(details["limits_64"] for *_, details in module.imports["memory"]):
                self.word, self.processor = 8, "wasm64"
            self.sections = [_PLAIN, *(self._linked_sections() if self.is_linked else self._object_sections())]
            if not self.is_linked:
                self._read_linking()
                self._cut_padding()
            self.interface = dict(self._interface())
        except (Damaged, LookupError, ValueError) as error:
            raise InputError("the WebAssembly file is damaged or cut short") from error

    def _linked_sections(self) -> Iterator[Section]:
        from passopt.objects.wasm_module import CODE, CUSTOM

        for kind, (start, end) in self._module.spans:
            size = end - start
            yield _PLAIN._replace(offset=start, size=size, loaded=kind != CUSTOM, is_code=kind == CODE, flags=kind)

    def _object_sections(self) -> Iterator[Section]:
        for start, end in self._module.bodies:
            yield _PLAIN._replace(name=".text", offset=start, size=end - start, loaded=True, is_code=True)
        for start, end in self._module.segments:  # constants lie in the one memory too
            yield _PLAIN._replace(offset=start, size=end - start, in_ram=True)

    def _section_of(self, kind: str, index: int) -> int:
        return 1 + index + (len(self._module.bodies) if kind == "data" else -self._first)

    def _change(self, section: int, **fields: object) -> None:
        self.sections[section] = self.sections[section]._replace(**fields)  # type: ignore[arg-type]

    def _read_linking(self) -> None:
        module = self._module
        module.offset, end = module.custom["linking"]
        if module.number() != _LINKING_VERSION:
            raise ValueError("its linking section is of another version")
        while module.offset < end:
            kind, size = module.read_u8(), module.number()
            following = module.offset + size
            for index in module.entries():
                if kind == _SYMBOL_TABLE:
                    self._symbols.append(self._read_symbol())
                elif kind == _SEGMENT_INFO:
                    name, alignment, flags = module.read_string(), 1 << min(module.number(), 32), module.number()
                    traits = {"merged": bool(flags & _STRINGS), "retained": bool(flags & _RETAIN), "flags": flags}
                    loaded = name.partition(".")[2].partition(".")[0] != "bss"  # a linked module leaves its zeros out
                    self._change(
                        self._section_of("data", index), name=name, alignment=alignment, loaded=loaded, **traits
                    )
                elif kind == _INIT_FUNCTIONS:
                    _, symbol = module.number(), self._symbols[module.number()]
                    self._change(symbol.section, retained=bool(symbol.section))
                elif kind == _COMDATS:
                    self._read_comdat()
                else:
                    raise ValueError("its linking section has an unknown part")
            if module.offset != following:
                raise ValueError("a part of its linking section has another length")
        for symbol, (_, _, flags) in zip(self._symbols, self._flags, strict=True):
            if flags & (_EXPORTED | _NO_STRIP) and symbol.section > 0:
                self._change(symbol.section, retained=True)

    def _read_comdat(self) -> None:
        module = self._module
        module.read_string(), module.number()
        for _ in module.entries():
            kind, index = module.read_u8(), module.number()
            if kind < 2:
                self._change(self._section_of("func" if kind else "data", index), in_group=True)

    def _read_symbol(self) -> Symbol:
        module = self._module
        kind, flags = _SYMBOL_KINDS[module.read_u8()], module.number()
        binding: Binding = "local" if flags & _LOCAL else "weak" if flags & _WEAK else "global"
        defined, section, index, value, size = not flags & _UNDEFINED, ABSOLUTE, 0, 0, 0
        if kind == "data":
            name = module.read_string()
            if defined:
                index, value, size = module.number(), module.read_leb128(), module.read_leb128()
                section = ABSOLUTE if flags & _ABSOLUTE else self._section_of(kind, index)
        elif kind == "section":
            name, index = "", module.number()
        else:
            index = module.number()
            name = module.read_string() if defined or flags & _EXPLICIT_NAME else module.imports[kind][index][1]
            section = self._section_of(kind, index) if kind == "func" else ABSOLUTE
        self._flags.append((kind, index, flags))
        visibility = "hidden" if flags & _HIDDEN else "default"
        if not defined:
            return Symbol(name, "label", binding, visibility, UNDEFINED)
        if kind == "func":
            return Symbol(name, "function", binding, visibility, section)
        return Symbol(name, "section" if kind == "section" else "data", binding, visibility, section, value, size)

    def _read_relocations(self) -> dict[int, list[tuple[int, int, int, int]]]:
        """Return the offset in the file, the kind, the index and the addend of each relocation, by section."""
        module, found = self._module, defaultdict(list)
        starts = [each.offset for each in self.sections]
        for name in ("reloc.CODE", "reloc.DATA"):
            if name not in module.custom:
                continue
            module.offset = module.custom[name].start
            base = module.spans[module.number()][1].start
            for _ in module.entries():
                if (kind := module.read_u8()) not in _KNOWN_RELOCATIONS:
                    self.unreadable = f"a relocation of kind {kind}"
                    return {}
                offset, index = base + module.number(), module.number()
                addend = module.read_leb128(signed=True, max_bits=32) if kind in _WITH_ADDEND else 0
                found[bisect_right(starts, offset) - 1].append((offset, kind, index, addend))
        return {section: sorted(rows) for section, rows in found.items()}

    def _cut_padding(self) -> None:
        """Make `content` the sections' bytes with the linker's numbers zeroed and short, and place the relocations."""
        filled, content, places = self._read_relocations(), bytearray(), defaultdict(list)
        for number, section in enumerate(self.sections):
            start, copied, slack = len(content), section.offset, 0
            for offset, kind, index, addend in filled.get(number, ()):
                content += self.content[copied:offset]
                places[number].append((len(content) - start, kind, index, addend))
                short = _SHORT_BYTES.get(kind)
                content += bytes(short or 4)
                copied, slack = (
                    offset + (_PADDED_BYTES if short else 4),
                    slack + (_PADDED_BYTES - short if short else 0),
                )
            content += self.content[copied : section.offset + section.size]
            if section.is_code:  # its length, and its entry in the list of functions
                content += bytes(_number_bytes(len(content) - start) + 1)
                slack += _number_bytes(section.size) - _number_bytes(section.size - slack)
                slack += 3 + sum(map(len, self.signature(number)))  # a type that no other function may have
            self._change(number, offset=start, size=len(content) - start, slack=slack)
        self.content = bytes(content)
        self._symbols = [
            each._replace(size=self.sections[each.section].size) if each.is_function else each for each in self._symbols
        ]
        for number, rows in places.items():
            self._relocations[number] = [
                Relocation(offset, kind, self._named(kind, index), addend) for offset, kind, index, addend in rows
            ]
            self._filled[number] = [(offset, self._named(kind, index)) for offset, kind, index, _ in filled[number]]

    def _named(self, kind: int, index: int) -> Symbol:
        return Symbol(str(self.types[index]), section=ABSOLUTE) if kind == _TYPE_INDEX else self._symbols[index]

    def _described(self, kind: str, index: int) -> str:
        return str(self.callee_signature(index)) if kind == "func" else kind

    def _interface(self) -> Iterator[tuple[str, tuple[str, object]]]:
        module = self._module
        for name, (start, end) in module.custom.items():
            if not _DESCRIBES_CODE.match(name):
                yield (
                    "the features" if name == "target_features" else f"the section {name}",
                    ("", module.data[start:end]),
                )
        for name, kind, index in module.exports:
            yield f"the export {name}", (name, self._described(kind, index))
        if self.is_linked:
            yield "the memory", ("", module.limits)
            for kind, imports in module.imports.items():
                for index, (source, name, details) in enumerate(imports):
                    limits = [value for key, value in details.items() if not key.endswith("_index")]
                    yield f"the import {source}.{name}", (name, (self._described(kind, index), limits))
        for symbol, (kind, index, flags) in zip(self._symbols, self._flags, strict=True):
            traits = self._described(kind, index), flags & (_EXPORTED | _NO_STRIP | _THREAD_LOCAL)
            if flags & _UNDEFINED and kind in ("func", "tag"):  # it is an import unless the link defines it
                yield (
                    f"the import {symbol.name}",
                    (symbol.name, (traits, symbol.binding, module.imports[kind][index][:2])),
                )
            elif not flags & (_UNDEFINED | _LOCAL):
                yield f"the exported symbol {symbol.name}", (symbol.name, traits)

    @property
    def symbols(self) -> list[Symbol]:
        return self._symbols

    @cached_property
    def relocations(self) -> dict[int, list[Relocation]]:
        return {number: found for number, found in self._relocations.items() if self.sections[number].loaded}

    def callee_signature(self, index: int) -> "Signature":
        """Return the signature of the function that a `call` names by this index."""
        return self.types[self._module.signatures[index]]

    def signature(self, section: int) -> "Signature":
        """Return the signature of the function that a section of an object holds."""
        return self.callee_signature(self._first + section - 1)

    def instructions(self, section: int) -> list[Instruction]:
        """Return those of the function that a section of an object holds. Raises ValueError unless they fill it."""
        found = self._module.instructions(section - 1)
        starts = [start for start, _, _ in found]
        symbols = {bisect_right(starts, offset) - 1: symbol for offset, symbol in self._filled[section]}
        return [Instruction(name, values, symbols.get(at)) for at, (_, name, values) in enumerate(found)]
