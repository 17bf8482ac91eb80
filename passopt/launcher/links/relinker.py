"""The user's own link, with a given object in the place of the one that LTO would make.

Taking the bitcode out of a link would change how its symbols resolve, and so which archive members it takes. So every
input stays, and options are added. One makes LTO delete all that it is given. Another names a ThinLTO cache, in which
the entry for an added, empty module holds our object. lld then treats that object exactly as it does its own.
"""

import os
import re
import shutil
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from passopt.compiler.invocation import run_program
from passopt.errors import PassoptError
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


class Relinker:
    """Links up to `slots` objects in the place of LTO's.

    `front_end` is `clang -cc1` for the link's target. `merged` is the module of full LTO, if the link has one.
    """

    def __init__(
        self, lld: Lld, scratch: Path, front_end: Sequence[str], slots: int, merged: Path | None, has_assembly: bool
    ) -> None:
        self._lld, self._scratch, self._front_end = lld, scratch, front_end
        self._cache, self._name = scratch / "cache", os.path.basename(lld.output)
        self.options = [*deleting_options(scratch), f"--thinlto-cache-dir={self._cache}", "--thinlto-cache-policy="]
        self.options.append(NO_DWO)
        self._slots = self._empty_modules(slots, split=merged is not None)
        self.inputs = [*([self._end_of_assembly(merged)] if merged and has_assembly else []), *map(str, self._slots)]
        self._run()  # it fails for want of the program, but fills the cache
        self._entries = self._cache_entries()
        found = {int(mark[1]): entry for entry in self._entries if (mark := _SLOT.search(entry.read_bytes()))}
        if len(found) != slots:
            raise PassoptError("lld does not take objects from its cache")
        self._slot_entries = [found[number] for number in range(slots)]
        for entry in self._entries:
            entry.write_bytes(b"")  # lld skips an empty entry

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

    def _cache_entries(self) -> set[Path]:
        return set(self._cache.glob("llvmcache-*"))

    def _run(self, *more: str) -> Run:
        shutil.rmtree(folder := self._scratch / "linked", ignore_errors=True)
        return self._lld.run(folder, *self.options, *more, first=self.inputs)

    def hold(self, objects: Sequence[bytes]) -> None:
        """Make `objects` the ones that a link with `inputs` first and `options` last takes."""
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

    def as_typed(self, report: bytes) -> bytes:
        """Return a report or message of lld's as it would be without the added inputs."""
        ours = self._slots[0].with_name(f"{self._name}.lto.{self._name}.lto.o")
        report = report.replace(os.fsencode(ours), os.fsencode(f"{self._lld.output}.lto.o"))
        scratch = re.escape(os.fsencode(self._scratch.name))
        report = re.sub(rb"(?m)^\n.*%b.*:\n" % scratch, b"", report)  # a dependency file's empty rules
        return re.sub(rb"(?m)^.*%b.*\n" % scratch, b"", report)
