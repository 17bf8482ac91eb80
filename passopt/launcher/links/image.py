"""A linked image, read with its map, and what makes two images the same program."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from passopt.launcher.links.lld import Run
from passopt.objects.object_file import read_object

_LTO = ""  # stands for the name of any object that LTO made
_MAP_LINE = re.compile(r"^ *[0-9a-f]+ +[0-9a-f]+ +([0-9a-f]+) +\d+ ( {16}| {8}|)(.*)$", re.MULTILINE)
_RUN_IN_ORDER = (".init_array", ".preinit_array", ".fini_array", ".ctors", ".dtors")
_UNWIND_TABLES = (".eh_frame", ".ARM.exidx")  # the linker merges their entries with those of their neighbours
# LTO gives each function and variable a section such as .text.main, unless the programmer has named one.
_USUAL_SECTION = re.compile(r"\.(text|data\.rel\.ro|[slt]?(?:data|rodata|bss))(?:\.(.*))?")
_COMPILERS_LABELS = ("$", ".", "GCC_except_table", "OUTLINED_FUNCTION_")
_SERIAL_NUMBER = re.compile(r"(?:(?:\.llvm)?\.\d+)+$")


def original_name(symbol: str) -> str:
    """Return a static symbol's name in its source, less the number that LTO adds to tell it from others."""
    return _SERIAL_NUMBER.sub("", symbol)


class InputSection(NamedTuple):
    """A section that has bytes in the image, and where the linker put it."""

    output: str
    file: str
    name: str
    size: int
    symbols: list[str]

    @property
    def kind(self) -> str | None:
        """Such as `text` or `bss` where the compiler chose the section's name, and None where the programmer did."""
        if self.name == "COMMON":  # of -fcommon. Once ThinLTO's modules are merged, these are plain variables
            return "bss"
        if not (found := _USUAL_SECTION.fullmatch(self.name)):
            return None
        rest = found[2] or "startup"
        own = rest.startswith(("startup", ".L")) or any(f".{rest}".endswith(f".{name}") for name in self.symbols)
        return found[1] if own else None

    @property
    def destination(self) -> str:
        """The output section. Those that a script does not mention get one each, and all count as one."""
        return "" if self.kind and self.output == self.name != f".{self.kind}" else self.output


class Image:
    """What one run of lld wrote."""

    def __init__(self, run: Run) -> None:
        self.messages, self.file = run.messages, read_object(run.output.read_bytes())
        self.size = self.file.size
        allocated = {each.name for each in self.file.contents.sections if each.loaded or each.in_ram}
        found: list[InputSection] = []
        output, symbols = "", list[str]()
        for size, indent, text in _MAP_LINE.findall(run.map_text):
            if not indent:
                output = text
            elif len(indent) > 8:
                symbols.append(text)
            elif text.endswith(")") and ":(" in text:
                file, _, name = text[:-1].rpartition(":(")
                file = _LTO if f"{run.output.name}.lto." in file else file
                found.append(InputSection(output, file, name, int(size, 16), symbols := []))
        self.sections = [
            each
            for each in found
            if each.size and each.output in allocated and each.file != "<internal>"
            if not each.name.startswith(_UNWIND_TABLES)
        ]

    @property
    def fingerprint(self) -> object:
        """What two links of the same objects agree in."""
        return self.layout

    @property
    def layout(self) -> list[tuple[str, str, str]]:
        """Each input section in order, with its output section and its file."""
        return [(each.output, each.file, each.name) for each in self.sections]

    @property
    def native_symbols(self) -> frozenset[str]:
        """The global symbols that the image has from native objects and libraries."""
        found = {symbol for each in self.sections if each.file != _LTO for symbol in each.symbols}
        symbols = (self.file.defined[name] for name in found & self.file.defined.keys())
        return frozenset(each.name for each in symbols if each.binding != "local" or each.visibility == "hidden")

    @cached_property
    def _usual_outputs(self) -> dict[str | None, str]:
        counts: dict[str | None, Counter[str]] = defaultdict(Counter)
        for each in self.sections:
            if each.file == _LTO and each.kind:
                counts[each.kind][each.destination] += 1
        return {kind: outputs.most_common(1)[0][0] for kind, outputs in counts.items()}

    def _placed(self, usual: Mapping[str | None, str]) -> list[tuple[InputSection, str]]:
        """Return LTO's symbols that an attribute or a script's pattern has set apart from others of their kind."""
        return [
            (each, original_name(symbol))
            for each in self.sections
            if each.file == _LTO and (not each.kind or each.destination != usual.get(each.kind, each.destination))
            for symbol in each.symbols
            if not symbol.startswith(_COMPILERS_LABELS)
        ]

    @property
    def functions_placed_by_script(self) -> set[str]:
        """Those that a pattern such as `*(.text.erase)` sends to another output section than the rest."""
        return {name for section, name in self._placed(self._usual_outputs) if section.kind == "text"}

    def _placement(self, usual: Mapping[str | None, str]) -> object:
        """Return where the symbols that are set apart lie. The order of data counts, since it may be a table."""
        code = {original_name(name) for name, symbol in self.file.defined.items() if symbol.is_function}
        placed = [(section.destination, name) for section, name in self._placed(usual)]
        return sorted(each for each in placed if each[1] in code), [each for each in placed if each[1] not in code]

    @property
    def _constructors(self) -> list[object]:
        tables = ((each.output, each.file, each.name) for each in self.sections if each.name.startswith(_RUN_IN_ORDER))
        return [table for table, _ in groupby(tables)]

    @property
    def _ram(self) -> int:
        return sum(each.size for each in self.file.contents.sections if each.in_ram and each.name != ".relro_padding")

    @property
    def _properties(self) -> list[bytes]:
        """The notes that turn on protections such as BTI and CET, which every object of a link must ask for."""
        return [
            self.file.contents.data(each) for each in self.file.contents.sections if each.name == ".note.gnu.property"
        ]

    def difference_from(self, baseline: "Image") -> str | None:
        """Return how this image is not the baseline's program, or None. It may do without a routine of a library."""
        if {each for each in self.layout if each[1] != _LTO} - set(baseline.layout):
            return "it takes other sections from the native objects and libraries"
        if self._constructors != baseline._constructors:
            return "it runs its constructors in another order"
        if (
            self.file.contents.exports != baseline.file.contents.exports
            or self.file.undefined - baseline.file.undefined
        ):
            return "it exports or needs other symbols"
        if self._placement(baseline._usual_outputs) != baseline._placement(baseline._usual_outputs):
            return "it moves a function or variable that an attribute or the linker script has placed"
        if self._properties != baseline._properties:
            return "it has other GNU properties"
        return "it needs more RAM" if self._ram > baseline._ram else None
