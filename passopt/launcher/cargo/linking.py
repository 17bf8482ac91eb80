"""rustc's own run of a call, kept in a scratch folder, and its link with other objects in the place of its own."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.invocation import run_program
from passopt.errors import PassoptError
from passopt.launcher.cargo.libraries import LINK_LISTING, kept_members, run_keeping_ir, with_bitcode
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.links.image import Image, InputSection
from passopt.objects.elf import Elf
from passopt.objects.object_file import ObjectFile, read_object

_WORD = re.compile(rb'(?:[^\s"]|"(?:[^"\\]|\\.)*")+')
_ESCAPE = re.compile(rb'\\(?:x(\w\w)|u\{(\w+)\}|(.))|"')
_NAME = re.compile(rb"[\w$.]{4,}")


def _unescaped(found: re.Match[bytes]) -> bytes:
    byte, character, other = found.groups()
    if byte or character:
        return bytes([int(byte, 16)]) if byte else chr(int(character, 16)).encode()
    return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(other, other or b"")


def words_in(printed: bytes) -> list[str]:
    """Return the words of a command as Rust prints it, for `env` to run. No shell reads its escapes."""
    words = [os.fsdecode(_ESCAPE.sub(_unescaped, word)) for word in _WORD.findall(printed)]
    return words if words[:1] == ["env"] else ["env", *words]


def names_in(paths: Collection[Path]) -> set[str]:
    """Return every word in these files that could be a symbol, whatever their format."""
    return {name.decode() for path in paths for name in set(_NAME.findall(path.read_bytes()))}


def loaded_bytes(image: ObjectFile) -> list[tuple[str, int, bytes]]:
    """Return what an image puts in memory, less its build ID, which stripping changes."""
    loaded = (each for each in image.contents.sections if each.loaded and each.role != "note")
    return [(each.name, each.address, image.contents.data(each)) for each in loaded]


class SymbolImage(Image):
    """An image that is known by its symbols and the `objects` that went into it, since its linker may be any."""

    def __init__(self, content: bytes, objects: Sequence[ObjectFile]) -> None:
        self.messages, self.file = "", read_object(content)
        self.size = self.file.size
        homes = {
            name: built.contents.sections[symbol.section]
            for built in objects
            for name, symbol in built.defined.items()
            if symbol.section > 0
        }
        symbols = (each for each in self.file.defined.values() if each.section > 0 and each.size)
        found = defaultdict(list)
        for symbol in sorted(symbols, key=lambda each: (each.address, each.name)):
            if (home := homes.get(symbol.name)) and home.merged:  # the linker puts such constants in its own order
                continue
            place = ("", home.name) if home else ("a library", symbol.name)
            found[self.file.contents.sections[symbol.section].name, *place].append(symbol.name)
        self.sections = [InputSection(*place, 1, names) for place, names in found.items()]


@dataclass(frozen=True, eq=False)
class CodegenUnit:
    """One object that rustc wrote for the link, and its optimised IR."""

    path: str  # of the object, or of the archive that holds it
    bitcode: bytes
    object: ObjectFile

    @property
    def is_member(self) -> bool:
        return self.path.endswith(".rlib")


class Rehearsal:
    """Runs a call with `more` options in the new `folder`, and keeps what rustc would delete. Raises PassoptError."""

    def __init__(self, call: RustcCall, folder: Path, *more: str) -> None:
        self.folder = folder
        folder.mkdir()
        run_keeping_ir(call, folder, *more)
        self._output, self._words = folder / call.output.name, words_in((folder / LINK_LISTING).read_bytes())
        if str(self._output) not in self._words or not self._output.read_bytes().startswith(Elf.MAGIC):
            raise PassoptError("its target's programs are not ELF files")
        self.image = read_object(self._output.read_bytes())
        own = with_bitcode(Path(word) for word in self._words if word.startswith(str(folder)) and word.endswith(".o"))
        self.units = [CodegenUnit(str(path), bitcode, read_object(path.read_bytes())) for path, bitcode in own.items()]
        if not self.units:
            raise PassoptError("rustc keeps no IR of it")
        for archive in dict.fromkeys(word for word in self._words if word.endswith(".rlib")):
            self.units += [CodegenUnit(archive, ir, read_object(code)) for ir, code in kept_members(Path(archive))]

    def names_outside(self, units: Collection[CodegenUnit]) -> set[str]:
        """Return the symbols that the link's options, and the files that they name, may mean. `units` are left out."""
        parts = {part for word in self._words for part in (word, *re.split("[,=]", word), word.removeprefix("-T"))}
        files = set(filter(os.path.isfile, parts)) - {str(self._output), *(each.path for each in self.units)}
        others = (each.object.symbols for each in self.units if each not in units)
        return parts.union(names_in(list(map(Path, files))), *others)

    def link(self, with_symbols: bool, content: bytes = b"", replaced: Collection[CodegenUnit] = ()) -> bytes:
        """Return the image with the object `content` in the place of the `replaced` ones. Raises PassoptError.

        A replaced member stays in its archive, where nothing asks for it any more.
        """
        gone, words = [each.path for each in replaced if not each.is_member], list(self._words)
        if content:
            (ours := self._output.with_name("passopt.rcgu.o")).write_bytes(content)
            words.insert(words.index((*gone, self.units[0].path)[0]), str(ours))
        through_driver = any(word.startswith("-Wl,") for word in words)
        words += [f"{'-Wl,' * through_driver}--strip-debug"] * with_symbols  # it takes back --strip-all
        if (done := run_program([word for word in words if word not in gone], may_fail=True)).returncode:
            raise PassoptError(os.fsdecode(done.stderr).strip().partition("\n")[0][:200] or "the linker failed")
        return self._output.read_bytes()


class RustJudge:
    """Compares links of one object in the place of `units` with rustc's own. It is safe to call from many threads."""

    def __init__(self, rehearsal: Rehearsal, baseline: SymbolImage, units: Collection[CodegenUnit]) -> None:
        self.rehearsal, self.baseline, self._units, self._lock = rehearsal, baseline, units, threading.Lock()
        self._others = [each.object for each in rehearsal.units if each not in units]
        self._verdicts: dict[bytes, int | str] = {}

    def link(self, content: bytes, with_symbols: bool = False) -> bytes:
        """Return the image that an object gives. Raises PassoptError."""
        return self.rehearsal.link(with_symbols, content, self._units)

    def verdict(self, content: bytes) -> int | str:
        """Return the bytes of the image that an object gives, or how it fails."""
        with self._lock:
            if content not in self._verdicts:
                try:
                    image = SymbolImage(self.link(content, with_symbols=True), [*self._others, read_object(content)])
                    self._verdicts[content] = image.difference_from(self.baseline) or image.size
                except PassoptError as error:
                    self._verdicts[content] = str(error)
            return self._verdicts[content]
