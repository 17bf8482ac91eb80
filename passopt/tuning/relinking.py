"""A project's own link command, run again with some inputs replaced. It writes only to a scratch folder."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from passopt.compiler.command import arguments_in, with_response_files
from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import run_program
from passopt.errors import CompileFailure, InputError
from passopt.launcher.links.inputs import members
from passopt.storage import stamp
from passopt.tuning.commands import LinkCall, resolved
from passopt.tuning.file_watch import watching

Replacements = Mapping[Path, Path]  # what to read in the place of each resolved path

_STRIPPING = ("-s", "--strip-all", "-x", "--discard-all")  # profilers need the symbols
_TAKE_A_NAME = ("--exclude-libs", "-exclude-libs", "--soname", "-soname", "-h")  # which may also be that of an input
_MAGIC, _INDEX_WIDTHS = b"!<arch>\n", {b"/": 4, b"/SYM64/": 8}
_ORIGIN = re.compile(r"\$(ORIGIN|\{ORIGIN\})")


def for_linker(*words: str) -> list[str]:
    return [each for word in words for each in ("-Xlinker", word)]


def _entry(name: bytes, content: bytes) -> bytes:
    """Return a member of an archive, with its header and padding."""
    return b"%-16b%-12d%-6d%-6d%-8d%-10d`\n" % (name, 0, 0, 0, 644, len(content)) + content + b"\n" * (len(content) % 2)


class Archive:
    """A static library that can be written again with other members, which define the same symbols.

    So its index stays. `ar` would make a new one, for which it loads every LTO plugin and takes longer than a link.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.members = path, list(members(str(path)))

    def _index(self, offsets: Mapping[int, int]) -> bytes:
        """Return the index, if there is one, for members that are to lie at `offsets` from its end."""
        with self.path.open("rb") as file:
            header = file.read(len(_MAGIC) + 60)[len(_MAGIC) :]
            if not (width := _INDEX_WIDTHS.get(name := header[:16].rstrip())):
                return b""
            index = bytearray(file.read(int(header[48:58])))
        end = len(_MAGIC) + len(_entry(name, bytes(index)))
        for at in range(width, width + width * int.from_bytes(index[:width]), width):
            index[at : at + width] = (end + offsets[int.from_bytes(index[at : at + width])]).to_bytes(width)
        return _entry(name, bytes(index))

    def rewritten(self, contents: Mapping[int, bytes], scratch: Path) -> Path:
        """Return a copy under `scratch`, never a thin one, in which the members at these places have `contents`."""
        names = [os.fsencode(os.path.basename(each.name)) + b"/\n" for each in self.members]
        entries = [_entry(b"//", b"".join(names))]
        for place, (each, at) in enumerate(zip(self.members, accumulate(map(len, names), initial=0), strict=False)):
            entries.append(_entry(b"/%d" % at, contents.get(place) or each.read()))
        offsets = dict(zip((each.offset for each in self.members), accumulate(map(len, entries)), strict=False))
        copy = Path(tempfile.mkdtemp(dir=scratch), self.path.name)
        copy.write_bytes(b"".join((_MAGIC, self._index(offsets), *entries)))
        return copy


class Relink:
    """Repeats one link. Making one links once, into `first`, and raises InputError if that cannot be done safely.

    `missing` gives an object for each input that the build has not left as one: a source, or a deleted file.
    """

    def __init__(self, call: LinkCall, missing: Replacements, scratch: Path) -> None:
        self.call, self._missing, self._scratch = call, missing, scratch
        self.first = Path(tempfile.mkdtemp(dir=scratch), call.output.name)
        try:
            with watching(self._refuse_write) as starter:
                self._read = starter.submit(self._link, self.words({}), self.first).result()
        except CompileFailure as failure:
            raise InputError(str(failure)) from failure
        self.inputs = list(dict.fromkeys(filter(Path.is_file, (resolved(call.folder, name) for name in self._read))))
        self._stamps = {path: stamp(str(path)) for path in self.inputs}

    def _refuse_write(self, path: Path, _: bool) -> None:
        if not (path.is_relative_to(self._scratch) or path.is_char_device()):
            raise InputError(f"cannot link {self.call.output.name} again without changing {path}")

    @cached_property
    def _words(self) -> list[tuple[str, str]]:
        """The command's words but its output, each marked as an `input`, an `option` or a word for the `linker`."""
        found = []
        given = [word for each in self.call.line.arguments if each.name not in ("-o", "-s") for word in each.words]
        for each in arguments_in(without_side_effects(given)):
            if each.name == "-Xlinker" or each.name.startswith("-Wl,"):
                pieces = with_response_files(each.words[1:] or each.words[0].split(",")[1:], self.call.folder)
                found += [("linker", piece) for piece in pieces if piece and piece not in _STRIPPING]
            else:
                found += [("option" if each.name else "input", word) for word in each.words]
        return found

    def has_option(self, name: str) -> bool:
        """Return whether the command gives the linker the long option `name`."""
        return any(kind == "linker" and re.match(f"--?{name}(=|$)", word) for kind, word in self._words)

    def words(self, replacements: Replacements, moved: bool = False) -> list[str]:
        """Return the words after the compiler. An image that is to run `moved` keeps the folders that it searches."""
        found, places = [], {**self._missing, **replacements}
        for (_, before), (kind, word) in pairwise([("", ""), *self._words]):
            if kind != "option" and before not in _TAKE_A_NAME:
                word = str(places.get(resolved(self.call.folder, word), word))
            if moved and "$" in word:
                word = _ORIGIN.sub(lambda _: str(self.call.output.parent), word)
            found += for_linker(word) if kind == "linker" else [word]
        return found

    def _link(self, words: Sequence[str], output: Path, last: Sequence[str] = ()) -> list[str]:
        """Link `words` into `output`, and return the names of the files that the linker read."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            listing = Path(scratch, "inputs")
            own = [f"--dependency-file={listing}", *[f"-Map={scratch}/map"] * self.has_option("Map")]
            own += ["--thinlto-cache-dir="] * self.has_option("thinlto-cache-dir")
            command = (*self.call.line.compiler, *words, *for_linker(*own), *last, "-w", "-o", str(output))
            done = run_program(["env", f"TMPDIR={scratch}", *command], self.call.folder)
            if done.returncode or not output.exists():
                lines = os.fsdecode(done.stderr).splitlines() or ["no reason"]
                cause = next((line for line in lines if "in function" not in line), lines[0])
                raise CompileFailure("error", f"cannot link {self.call.output.name}: {cause[:500]}")
            listed = re.findall(r"\n\n(.+):", os.fsdecode(listing.read_bytes()))
            return [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in listed]

    def _searched_for(self, replacements: Replacements) -> Iterator[tuple[str, Path]]:
        """Yield the name under which the linker finds each replaced file that the command does not name."""
        named = {resolved(self.call.folder, word) for kind, word in self._words if kind != "option"}
        wanted = {word.removeprefix("-l").removeprefix(":") for _, word in self._words}
        for name in self._read:
            path, base = resolved(self.call.folder, name), os.path.basename(name)
            asked = not wanted.isdisjoint((base, base.removeprefix("lib").rpartition(".")[0]))
            if path in replacements and (asked or path not in named):
                yield base, replacements[path]

    def check_inputs(self) -> None:
        """Raise InputError if an input has changed since the first link."""
        if changed := next((path for path, old in self._stamps.items() if stamp(str(path)) != old), None):
            raise InputError(f"{changed} changed while the program was being tuned")

    def run(self, replacements: Replacements, output: Path, first: Sequence[str], last: Sequence[str]) -> None:
        """Link into `output` with the words `first` and `last` added. Raises CompileFailure."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as overlay:
            for name, path in dict(self._searched_for(replacements)).items():
                Path(overlay, name).symlink_to(path)
            words = [f"-L{overlay}", *first, *self.words(replacements, moved=True)]
            for name in self._link(words, output, last):
                if resolved(self.call.folder, name) in replacements:  # as when a linker script names it
                    raise InputError(f"cannot link {self.call.output.name} with another file in the place of {name}")
