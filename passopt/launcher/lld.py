"""lld's own command line for a link, run again in a scratch folder with other inputs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.expansion import jobs_in
from passopt.compiler.invocation import run_program
from passopt.errors import CompileFailure, PassoptError
from passopt.launcher.calls import NOT_LLD, Call, Declined

# These write more files, or change LTO in ways that the compiler cannot repeat.
_UNSUPPORTED = re.compile(
    r"@|-[ri]$|--?(relocatable|save-temps|reproduce|out-implib|cmse-implib|why-extract|time-trace|opt-remarks"
    r"|print-(archive-stats|symbol-order)|load-pass-plugin|thinlto-index|lto=|lto-(?!O[1-3]|whole-program)"
    r"|plugin-opt=(dwo_dir|save-temps|emit-|obj-path|opt-remarks|lto-partitions|thinlto-index"
    r"|O0|cs-profile|sample-profile))"
)
_FOR_LLVM = re.compile(r"--?(mllvm|plugin-opt)(?:=(.*))?")
_OUTPUTS = re.compile(r"-(o)$|--?(Map|dependency-file)(?:=(.*))?$")
_INPUT_SECTION = re.compile(r"^ *(?:[0-9a-f]+ +){3}\d+ +(\S.*):\((.*)\)$", re.MULTILINE)
_RUN_IN_ORDER = (".init_array", ".preinit_array", ".fini_array", ".ctors", ".dtors")
_OURS = "the LTO object"


@dataclass(frozen=True)
class Image:
    path: Path
    content: bytes
    map_text: str

    @property
    def _sections(self) -> list[tuple[str, str]]:
        found = _INPUT_SECTION.findall(self.map_text)
        return [(_OURS if file.endswith(".lto.o") else file, section) for file, section in found]

    @property
    def other_sections(self) -> list[tuple[str, str]]:
        """All that came from native objects and archives."""
        return sorted({(file, name.partition("+")[0]) for file, name in self._sections if file != _OURS})

    @property
    def constructors(self) -> list[tuple[str, str]]:
        return [(file, name) for file, name in self._sections if name.startswith(_RUN_IN_ORDER)]


@dataclass(frozen=True)
class LldCommand:
    words: tuple[str, ...]  # without the files that it writes
    name: str  # of the output
    map_file: str | None

    @property
    def llvm_options(self) -> list[str]:
        """The options that the link gives to LLVM, in any of lld's spellings."""
        options, words = [], iter(self.words)
        for word in words:
            if spelt := _FOR_LLVM.fullmatch(word):
                value = next(words, "") if spelt[2] is None else spelt[2]
                options += [value] if value.startswith("-") else []
        return options

    def run(self, folder: Path, *more: str) -> Image:
        folder.mkdir()
        path, map_path = folder / self.name, folder / "link.map"
        command = [*self.words, *more, "-o", str(path), f"-Map={map_path}"]
        if run_program(command).returncode:
            raise PassoptError("lld could not link it again")
        return Image(path, path.read_bytes(), os.fsdecode(map_path.read_bytes()))

    def with_object(self, native: Path, bitcode_files: set[str], last: bool) -> "LldCommand":
        """`native` in place of the bitcode: last, where lld puts its own, or ahead of what could pull bitcode in."""
        kept = [word for word in self.words if word not in bitcode_files]
        early = (n for n, word in enumerate(self.words) if word in bitcode_files or re.match(r"-l|[^-].*\.a$", word))
        place = len(kept) if last else next(early, len(kept))
        return LldCommand((*kept[:place], str(native), *kept[place:]), self.name, self.map_file)


def lld_command(call: Call) -> LldCommand:
    """What the compiler would run for `call`. Raises Declined unless that is a link that can be done again."""
    try:
        shown = run_program([*call.command, "-###", *call.words[len(call.command) :]])
    except CompileFailure as error:
        raise Declined("the compiler failed") from error
    jobs = jobs_in(shown.stderr)
    if len(jobs) > 1:
        raise Declined("it compiles and links in one call")
    words = iter(jobs[0] if jobs else ())
    kept, map_file = [next(words, "")], None
    if "lld" not in os.path.basename(os.path.realpath(kept[0])) or "link" in os.path.basename(kept[0]):
        raise Declined(NOT_LLD)
    if any("plugin-opt" in flag for flag in call.flags):
        raise Declined("LTO with the linker option -plugin-opt")
    for word in words:
        if _UNSUPPORTED.match(word):
            raise Declined(f"LTO with the linker option {'@file' if word[0] == '@' else word.partition('=')[0]}")
        if output := _OUTPUTS.match(word):
            value = output[3] or next(words, "")
            map_file = value if output[2] == "Map" else map_file
        else:
            kept.append(word)
    return LldCommand(tuple(kept), os.path.basename(call.output), map_file)
