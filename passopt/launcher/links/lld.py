"""lld's own command line for a link, and runs of it that write only to a scratch folder."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from passopt.compiler.command import with_response_files
from passopt.compiler.expansion import jobs_in
from passopt.compiler.invocation import run_program
from passopt.compiler.side_files import SideFiles
from passopt.compiler.toolchain import Compiler, identify, system_compilers
from passopt.errors import CompileFailure, InputError, PassoptError, ToolchainError
from passopt.launcher.calls import NOT_LLD, UNREADABLE, Call, Declined, is_lld, is_wasm_ld

# These write no image, write LTO's own products, or give LTO work that the search would not repeat.
_UNSUPPORTED = re.compile(
    r"-[ri]$|--?(relocatable|save-temps|reproduce|time-trace|opt-remarks|load-pass-plugin|fat-lto|chroot|rsp-quoting"
    r"|thinlto-(index|single|distributor)|lto=|lto-(?!O[1-3]|CGO|(no-)?whole-program|validate|known-safe)"
    r"|plugin-opt=(?!-|mcpu=|O[1-3]$|jobs=|dwo_dir=|thinlto$))"
)
_REPORTS = (
    *("Map", "dependency-file", "why-extract", "out-implib"),
    *("print-archive-stats=", "print-symbol-order", "print-gc-sections="),
)
# A run for passopt's own ends keeps its symbols, and says all that it has to say.
_PLAIN = ("--oformat=elf", "--strip-debug", "--no-demangle", "--error-limit=0", "--no-color-diagnostics")
PRINT_MAP = ("-M", "-print-map", "--print-map")  # these would win over --Map
NO_DWO = "--plugin-opt=dwo_dir="  # passopt writes the one for its own object


@dataclass(frozen=True)
class Run:
    """One run of lld, whose files all lie in `folder`."""

    folder: Path
    output: Path
    failed: bool
    messages: str
    printed: str = ""  # its standard output

    @property
    def map_text(self) -> str:
        return os.fsdecode((self.folder / "Map").read_bytes())

    @property
    def errors(self) -> list[str]:
        return re.findall(r"^\S+: error: (.*)", self.messages, re.MULTILINE)

    @property
    def files_read(self) -> list[str]:
        """The objects, archives and scripts of the link."""
        listed = re.findall(r"\n\n(.+):", os.fsdecode((self.folder / "dependency-file").read_bytes()))
        return [re.sub(r"\\([ #])", r"\1", path).replace("$$", "$") for path in listed]

    @property
    def resolutions(self) -> dict[str, list[tuple[str, str]]]:
        """Each bitcode input in order, with its symbols and the flags of each. It needs --save-temps=resolution."""
        listing, name = Path(f"{self.output}.resolution.txt"), ""
        found: dict[str, list[tuple[str, str]]] = {}
        for line in os.fsdecode(listing.read_bytes() if listing.exists() else b"").splitlines():
            if line.startswith(prefix := f"-r={name},"):
                symbol, _, flags = line.removeprefix(prefix).rpartition(",")
                found[name].append((symbol, flags))
            else:
                found.setdefault(name := line, [])
        return found


@dataclass(frozen=True)
class Lld:
    """The command that a call gives lld, with its response files read in."""

    words: tuple[str, ...]
    output: str
    directory: Path | None = None  # where it runs, if not here
    later_jobs: tuple[tuple[str, ...], ...] = ()  # the commands with which the compiler then rewrites the output

    @property
    def links_wasm(self) -> bool:
        return is_wasm_ld(self.words[0])

    def values(self, *options: str) -> Iterator[str]:
        """Yield the values of long options in any of lld's spellings. A name that ends in `=` has a joined value."""
        words = iter(self.words[1:])
        for word in words:
            name, equals, value = word.lstrip("-").partition("=")
            if word.startswith("-") and (name in options or name + equals in options):
                yield value if equals else next(words, "")

    @property
    def reports(self) -> list[str]:
        """The files that the link writes beside its output."""
        return list(self.values(*_REPORTS))

    @property
    def side_files(self) -> SideFiles:
        """The file that takes the debug information of LTO's code under -gsplit-dwarf."""
        folders = [each.removeprefix("dwo_dir=") for each in self.values("plugin-opt") if each.startswith("dwo_dir=")]
        dwo = os.path.join(folders[-1], "0.dwo") if any(folders[-1:]) else ""
        return SideFiles(("-gsplit-dwarf",), dwo_name=dwo, dwo=dwo)

    @cached_property
    def major(self) -> int:
        answer = run_program([self.words[0], "--version"]).stdout
        if not (found := re.search(rb"LLD (\d+)\.", answer)):
            raise PassoptError(NOT_LLD)
        return int(found[1])

    def compiler(self, call: Call) -> Compiler:
        """Return a clang of lld's own version, to write objects as lld would: the call's, or else one that is found."""
        beside = Path(os.path.realpath(shutil.which(self.words[0]) or self.words[0])).with_name("clang")
        for command in (*([] if call.calls_lld else [call.command]), *([[str(beside)]] if beside.exists() else [])):
            if (compiler := identify(*command)).major == self.major:
                return compiler
        for compiler in system_compilers():
            if compiler.major == self.major:
                return compiler
        raise ToolchainError(f"there is no clang {self.major} to go with lld {self.major}")

    def run(self, folder: Path, *more: str, first: Sequence[str] = ()) -> Run:
        """Link into the new `folder`, with the inputs `first` ahead of all others and the options `more` at the end."""
        # A script's patterns see the output's path in the name of the LTO object.
        output = mirrored(self.output, folder / "output")
        asked = [name for name in _REPORTS if name in ("Map", "dependency-file") or any(self.values(name))]
        reports = [f"--{name}={folder / name}" for name in (each.rstrip("=") for each in asked)]
        own = (*_PLAIN, NO_DWO, "--thinlto-cache-dir=", *reports, "-o", str(output))
        given = (word for word in self.words[1:] if word not in PRINT_MAP)
        done = run_program([self.words[0], *first, *given, *own, *more], self.directory, may_fail=True)
        return Run(folder, output, done.returncode != 0, os.fsdecode(done.stderr))


def mirrored(path: str, folder: Path) -> Path:
    """Return a place under `folder` whose name ends as `path` does. Its own folder is made."""
    place = Path(folder, *("__" if part == ".." else part for part in path.split("/")))
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def remapping(path: str, other: Path, before: str = "") -> str:
    """Return the option that makes lld read `other` for `path`, which may follow the pattern `before`."""
    if "=" in path:
        raise PassoptError(f"lld cannot read another file in the place of {path}")
    return f"--remap-inputs={before}" + re.sub(r"([][*?{}\\])", r"\\\1", path) + f"={other}"


def _linker_jobs(call: Call) -> Sequence[tuple[str, ...]]:
    try:
        shown = run_program([*call.command, "-###", *call.words[len(call.command) :]])
    except CompileFailure as error:
        raise Declined("the compiler failed") from error
    if shown.returncode:
        raise Declined("the compiler failed")
    if not (jobs := jobs_in(shown.stderr)) or not is_lld(jobs[0][0]) or (jobs[1:] and not is_wasm_ld(jobs[0][0])):
        raise Declined(NOT_LLD)
    return jobs


def lld_for(call: Call) -> Lld:
    """Return lld's part of `call`. Raises Declined unless that is a link that passopt can work on."""
    (program, *words), *later = [tuple(call.words)] if call.calls_lld else _linker_jobs(call)
    if call.link_plan and is_wasm_ld(program):
        raise Declined("a link of WebAssembly is not tuned for speed")
    try:
        words = with_response_files(words)
    except InputError as error:
        raise Declined(UNREADABLE) from error
    # clang passes -fprofile-use on like this, and that is part of the baseline that a speed plan beats.
    judged = (word for word in words if not (call.link_plan and word.startswith("-plugin-opt=cs-profile-path=")))
    if word := next(filter(_UNSUPPORTED.match, judged), None):
        option = re.match(r"(-+plugin-opt=)?[^=]*", word)
        raise Declined(f"LTO with the linker option {option and option[0]}")
    return Lld((program, *words), call.output, later_jobs=tuple(later))
