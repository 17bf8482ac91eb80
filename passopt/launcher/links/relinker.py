"""The user's own link, with a given object in the place of the one that LTO would make.

Taking the bitcode out of a link would change how its symbols resolve, and so which archive members it takes. So every
input stays, and options are added. One makes LTO delete all that it is given. Another names a ThinLTO cache, in which
the entry for an added, empty module holds our object. lld then treats that object exactly as it does its own.
"""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from passopt.compiler.invocation import run_program
from passopt.errors import PassoptError
from passopt.launcher.calls import Call
from passopt.launcher.links.image import Image
from passopt.launcher.links.lld import NO_DWO, Lld, Run

# `internalize` spares symbols of these names, so they lose them first.
_RENAMING = r"""
global variable: {source: '^(llvm\.|__stack_chk_)', transform: 'dropped.'}
function: {source: '^__stack_chk_', transform: 'dropped.'}
"""
_SLOT = re.compile(rb"\0passopt slot (\d+)\0")


def deleting_options(scratch: Path) -> list[str]:
    """Return the options that make LTO delete every function and variable, which takes it next to no time."""
    (renaming := scratch / "renaming.yaml").write_text(_RENAMING)
    return ["--lto-newpm-passes=rewrite-symbols,internalize,globaldce,strip", f"--mllvm=-rewrite-map-file={renaming}"]


def run_front_end(command: Sequence[str]) -> bytes:
    """Return what a `clang -cc1` command prints. Raises PassoptError if it fails."""
    if (done := run_program(command)).returncode:
        raise PassoptError(f"clang failed: {os.fsdecode(done.stderr).strip().partition(chr(10))[0][:200]}")
    return done.stdout


def for_linker(call: Call, words: Sequence[str]) -> list[str]:
    """Return arguments that bring `words` to the linker of `call`."""
    return list(words) if call.calls_lld else [each for word in words for each in ("-Xlinker", word)]


class RelinkSetup(NamedTuple):
    """What a relinker needs to know of a link."""

    lld: Lld
    scratch: Path
    front_end: Sequence[str]  # `clang -cc1` for the link's target
    inputs: Sequence[str]  # the linker's names for the bitcode that it takes, in order
    slots: int  # the most objects that it is to link
    merged: Path | None  # the module of full LTO, if the link has one
    has_assembly: bool  # at the level of that module


class Relinker(ABC):
    """Links objects in the place of LTO's, by putting them in ThinLTO's cache."""

    def __init__(self, setup: RelinkSetup) -> None:
        self._lld, self._scratch, self._cache = setup.lld, setup.scratch, setup.scratch / "cache"
        self.inputs = list[str]()  # that go first in the link, and `options` last
        self.options = [f"--thinlto-cache-dir={self._cache}", "--thinlto-cache-policy="]

    @abstractmethod
    def _link(self, folder: Path, *more: str) -> Run:
        """Link what the cache holds into the new `folder`."""

    @abstractmethod
    def image(self, run: Run) -> Image:
        """Return what a run wrote."""

    @abstractmethod
    def command(self, call: Call) -> list[str]:
        """Return the user's command, changed so that it links what the cache holds."""

    @abstractmethod
    def confirm(self, output: str) -> None:
        """Raise PassoptError if `command` has written something else to `output`."""

    @abstractmethod
    def as_typed(self, report: bytes) -> bytes:
        """Return a report or message of the linker's as it would be without the changes to the command."""

    def _fill_cache(self, slots: int) -> None:
        """Find the entries of the modules that are marked as slots, and empty every entry."""
        self._run()  # it may fail for want of the program, but fills the cache
        self._entries = self._cache_entries()
        found = {int(mark[1]): entry for entry in self._entries if (mark := _SLOT.search(entry.read_bytes()))}
        if len(found) != slots:
            raise PassoptError("lld does not take objects from its cache")
        self._slot_entries = [found[number] for number in range(slots)]
        for entry in self._entries:
            entry.write_bytes(b"")  # lld skips an empty entry

    def _cache_entries(self) -> set[Path]:
        return set(self._cache.glob("llvmcache-*"))

    def _run(self, *more: str) -> Run:
        shutil.rmtree(folder := self._scratch / "linked", ignore_errors=True)
        return self._link(folder, *more)

    def hold(self, objects: Sequence[bytes]) -> None:
        """Make `objects` the ones that `command` links."""
        for entry, content in zip_longest(self._slot_entries, objects, fillvalue=b""):
            assert isinstance(entry, Path), "there are more objects than slots"
            entry.write_bytes(content)

    @property
    def is_intact(self) -> bool:
        """Whether every link has found its modules in the cache. One that had not would lack the program."""
        return self._cache_entries() == self._entries

    def link(self, objects: Sequence[bytes], *more: str) -> Run:
        """Link `objects`, with the options `more`. The run's files last until the next one."""
        self.hold(objects)
        run = self._run(*more)
        if not self.is_intact:
            raise PassoptError("an input changed during the link")
        return run


class ElfRelinker(Relinker):
    """Adds empty modules as slots, and has LTO delete the program."""

    def __init__(self, setup: RelinkSetup) -> None:
        super().__init__(setup)
        self._front_end, self._name, merged = setup.front_end, os.path.basename(setup.lld.output), setup.merged
        self.options += (*deleting_options(setup.scratch), NO_DWO)
        self._slots = self._empty_modules(setup.slots, split=merged is not None)
        ending = [self._end_of_assembly(merged)] if merged and setup.has_assembly else []
        self.inputs = [*ending, *map(str, self._slots)]
        self._fill_cache(setup.slots)

    def _empty_modules(self, count: int, split: bool) -> list[Path]:
        """Return ThinLTO modules that have no symbols. Their objects' names end as that of lld's own does."""
        sources = [self._scratch / f"slot{number}" / f"{self._name}.lto.c" for number in range(count)]
        for number, source in enumerate(sources):
            source.parent.mkdir()
            source.write_text(f'__asm__(".ident \\"passopt slot {number}\\"");')
        thin = ("-flto=thin", "-flto-unit", *(["-fsplit-lto-unit"] if split else []))  # full LTO counts as split
        run_front_end([*self._front_end, "-emit-llvm-bc", *thin, *map(str, sources)])
        return [source.with_suffix(".bc") for source in sources]

    def _end_of_assembly(self, merged: Path) -> str:
        """Return a module that stops the assembler ahead of the module-level assembly, which no pass can delete.

        It has the merged module's flags, since a flag such as that for BTI holds only if every module has it.
        """
        source, emptied = self._scratch / "end.ll", self._scratch / "end.bc"
        emptying = ("-shared", "--plugin-opt=emit-llvm", *deleting_options(self._scratch))
        run_program([self._lld.words[0], str(merged), *emptying, "--noinhibit-exec", "-o", str(emptied)])
        text = run_front_end([*self._front_end, "-emit-llvm", "-o", "-", str(emptied)])
        source.write_bytes(re.sub(rb"(?m)(^module asm .*\n)+", b'module asm ".end"\n', text))
        run_front_end([*self._front_end, "-emit-llvm-bc", "-o", str(emptied), str(source)])
        return str(emptied)

    def _link(self, folder: Path, *more: str) -> Run:
        return self._lld.run(folder, *self.options, *more, first=self.inputs)

    def image(self, run: Run) -> Image:
        return Image(run)

    def command(self, call: Call) -> list[str]:
        given = call.words[len(call.command) :]
        return [*call.command, *for_linker(call, self.inputs), *given, *for_linker(call, self.options)]

    def confirm(self, output: str) -> None:
        """Nothing is to check, since the options hold for every input."""

    def as_typed(self, report: bytes) -> bytes:
        ours = self._slots[0].with_name(f"{self._name}.lto.{self._name}.lto.o")
        report = report.replace(os.fsencode(ours), os.fsencode(f"{self._lld.output}.lto.o"))
        scratch = re.escape(os.fsencode(self._scratch.name))
        report = re.sub(rb"(?m)^\n.*%b.*:\n" % scratch, b"", report)  # a dependency file's empty rules
        return re.sub(rb"(?m)^.*%b.*\n" % scratch, b"", report)
