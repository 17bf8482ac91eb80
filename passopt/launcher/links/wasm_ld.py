"""Runs of wasm-ld, and what its own LTO does with a link.

It lacks lld's option to read one file for another. So other files stand in by a change of the command itself.
"""

import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from passopt.compiler.invocation import run_program
from passopt.errors import PassoptError
from passopt.launcher.calls import COMPILER_FAILED, Declined
from passopt.launcher.links.image import Image
from passopt.launcher.links.inputs import copy_input, holds_bitcode, member_name, members
from passopt.launcher.links.lld import PRINT_MAP, Lld, Run, mirrored
from passopt.launcher.links.modules import END, START, LinkInputs, LtoModule, use_order_options
from passopt.launcher.links.thin import not_merged
from passopt.objects.object_file import ObjectFile, read_contents, read_object
from passopt.storage import stamp

QUICK_LTO = ("--lto-O0", "--lto-CGO0")
_INLINED = re.compile(r"'(.*?)' inlined into '(.*?)'(?: with | to match |:|$)", re.MULTILINE)


def with_stand_ins(words: Sequence[str], lld: Lld, stand_ins: Mapping[str, Path]) -> list[str]:
    """Return arguments of the linker or of clang under which the link reads each stand-in for its namesake."""
    searched = {os.path.normpath(word[2:] or after) for word, after in pairwise(lld.words) if word.startswith("-L")}
    first = [f"-L{new.parent}" for old, new in stand_ins.items() if os.path.normpath(os.path.dirname(old)) in searched]
    parts = (word.split(",") if word.startswith("-Wl,") else [word] for word in words)
    return [*first, *(",".join(str(stand_ins.get(part, part)) for part in each) for each in parts)]


def run_wasm_ld(lld: Lld, folder: Path, stand_ins: Mapping[str, Path], *more: str) -> Run:
    """Link into the new `folder`."""
    output = mirrored(lld.output, folder / "output")
    reports = [f"--{name}={folder / name}" for name in ("Map", "why-extract") if any(lld.values(name))]
    given = with_stand_ins([word for word in lld.words[1:] if word not in PRINT_MAP], lld, stand_ins)
    own = ("--no-color-diagnostics", "--thinlto-cache-dir=", *reports, "-o", str(output))
    done = run_program([lld.words[0], *given, *own, *more], may_fail=True)
    return Run(folder, output, done.returncode != 0, os.fsdecode(done.stderr), os.fsdecode(done.stdout))


@lru_cache(maxsize=16)
def _finished(lld: Lld, linked: bytes) -> ObjectFile:
    """Return a module as the jobs that follow the link leave it. Clang runs wasm-opt there, if it is installed."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        (module := Path(scratch, "module.wasm")).write_bytes(linked)
        for program, *words in lld.later_jobs:
            if run_program([program, *(str(module) if word == lld.output else word for word in words)]).returncode:
                raise PassoptError(f"{os.path.basename(program)} fails on the linked module")
        return read_object(module.read_bytes())


class WasmImage(Image):
    """What one run of wasm-ld wrote. No script places anything, so there is no map to read."""

    def __init__(self, lld: Lld, run: Run) -> None:
        self.messages, self.file, self.sections = run.messages, read_object(run.output.read_bytes()), []
        self.finished = _finished(lld, self.file.content)  # the file that the user gets
        self.size = self.finished.size

    @property
    def fingerprint(self) -> object:
        return code_and_data(self.file)

    def difference_from(self, baseline: Image) -> str | None:
        assert isinstance(baseline, WasmImage)
        for ours, theirs in ((self.file, baseline.file), (self.finished, baseline.finished)):
            if changed := ours.contents.changes_from(theirs.contents):
                return f"it changes {changed[0]}"
        return None


def code_and_data(module: ObjectFile) -> list[bytes]:
    """Return all of a linked module but its custom sections, which may hold its name or a random number."""
    return [module.contents.data(each) for each in module.contents.sections if each.loaded]


@dataclass(frozen=True)
class WasmInputs(LinkInputs):
    """Only a whole link shows wasm-ld's inputs, so its results are kept with them."""

    as_typed: Run
    saved: Run  # with --save-temps, from copies of the bitcode


def _traced_files(run: Run) -> Iterator[str]:
    """Yield the files that --trace has named, by themselves or as in `libc.a(puts.o)`."""
    for line in run.printed.splitlines():
        starts = (line[:end] for end, letter in enumerate(f"{line}(") if letter == "(")
        yield from list(filter(os.path.isfile, starts))[-1:]


def _names(path: str, copy: Path) -> dict[str, str]:
    """Return the linker's names for a file and its members, by those for the copy."""
    pairs = zip(members(str(copy)), members(path), strict=True)
    return {str(copy): path} | {member_name(str(copy), ours): member_name(path, theirs) for ours, theirs in pairs}


def stand_in_paths(files: Collection[str], folder: Path) -> dict[str, Path]:
    """Return a place under `folder` for each of `files`, in a new folder of its own."""
    return {path: mirrored(os.path.basename(path), folder / str(number)) for number, path in enumerate(files)}


def find_inputs(lld: Lld, scratch: Path) -> WasmInputs:
    """Have wasm-ld do the link. Raises Declined if that fails, or takes no bitcode."""
    if (as_typed := run_wasm_ld(lld, scratch / "theirs", {}, "--trace")).failed:
        raise Declined(COMPILER_FAILED)
    if not read_contents(as_typed.output.read_bytes()).is_linked:
        raise Declined("LTO with the linker option --emit-relocs")
    stamps = {path: stamp(path) for path in _traced_files(as_typed)}
    # ThinLTO's modules are saved beside the inputs.
    copies, names = stand_in_paths(list(filter(holds_bitcode, stamps)), scratch / "inputs"), dict[str, str]()
    for path, copy in copies.items():
        copy_input(path, str(copy))
        names |= _names(path, copy)
    saving = ("--save-temps", f"--lto-obj-path={scratch / 'saved' / 'object'}", "--mllvm=-pass-remarks=^inline$")
    saved = run_wasm_ld(lld, scratch / "saved", copies, *saving, *use_order_options(lld))
    if saved.failed or not (found := saved.resolutions):
        raise Declined(COMPILER_FAILED if saved.failed else "no input of the link is bitcode")
    resolutions = {names[name]: symbols for name, symbols in found.items()}
    return WasmInputs(resolutions, stamps, (saved.folder / "object1").exists(), as_typed, saved)


def run_lto(lld: Lld, inputs: LinkInputs, _: Path) -> tuple[Image, list[LtoModule], list[str]]:
    """Return the module of the user's link, and those of LTO. The first is that of full LTO, which may be empty."""
    assert isinstance(inputs, WasmInputs)
    run = inputs.saved
    inlinings = frozenset(_INLINED.findall(run.printed))  # the remarks do not say of which module they are
    prefixes = [f"{run.output}.0", *(name for name in run.resolutions if Path(f"{name}.{START}").exists())]
    modules = [
        LtoModule(
            Path(f"{prefix}.{START}").read_bytes(),
            Path(f"{prefix}.{END}").read_bytes(),
            (run.folder / f"object{task or ''}").read_bytes(),
            inlinings,
            None,
        )
        for task, prefix in enumerate(prefixes)
    ]
    return WasmImage(lld, inputs.as_typed), modules, []


def link_modules(lld: Lld, inputs: Sequence[str], visible: Collection[str], folder: Path) -> bytes:
    """Return the bitcode files as one module, in which only the `visible` symbols are external."""
    options = ("--no-entry", "--save-temps", *QUICK_LTO, *use_order_options(lld), "-o", str(folder / "merged"))
    exports = (f"--export-if-defined={name}" for name in sorted(visible))
    done = run_program([lld.words[0], *inputs, *exports, *options], may_fail=True)  # it lacks the native objects
    if not (merged := folder / f"merged.0.{START}").exists():
        raise not_merged(done.stderr, folder)
    return merged.read_bytes()
