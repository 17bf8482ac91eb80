"""Dealing a project's functions to sides, and cutting each file into one piece for each side.

A piece is a module that defines its side's functions and declares the others, with a baseline of its own. So whatever
is measured on one side, be it of a function or of a whole object, has no function of another in it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from passopt.cache import cache_key
from passopt.compiler.invocation import run_compiler
from passopt.compiler.unit import Unit, front_end_bitcode
from passopt.engines.survey import DEFINITION, NAME, survey_module, symbol_name
from passopt.levers.inlining import CallGraph
from passopt.objects.object_file import read_object

_LINKAGE = re.compile(rb"^(?:private|internal|(?:linkonce|weak)(?:_odr)?) (?:dso_local )?")
_DECLARED_PART = re.compile(rb".* #\d+|.*\)")
_ALIAS = re.compile(rb"^(@\S+) = [^\n]*\b(?:alias|ifunc) [^\n]*ptr " + NAME + rb"$", re.MULTILINE)
_LABEL_ADDRESS = re.compile(rb"blockaddress\(" + NAME + rb", [^)]*\)")


@dataclass(frozen=True)
class ProjectFile:
    unit: Unit
    text: bytes  # its IR

    @classmethod
    def of(cls, unit: Unit) -> "ProjectFile":
        flags = (*unit.quiet_flags, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
        return cls(unit, run_compiler(unit.compiler, flags, unit.bitcode, "ir", unit.directory)[0])

    @cached_property
    def _graph(self) -> CallGraph:
        return CallGraph(survey_module(self.text))

    @cached_property
    def digests(self) -> dict[str, bytes]:
        """Of the baseline's functions. One that it inlined away goes wherever its callers do."""
        return {name: f.digest for name, f in self._graph.functions.items() if name in self.unit.baseline.functions}

    def _needed_from_outside(self, names: Collection[str]) -> Iterator[str]:
        graph = self._graph
        pending, seen = [name for name in self.digests if name not in names], set[str]()
        while pending:
            fresh = (graph.functions[pending.pop()].calls.keys() & graph.functions.keys()) - seen
            seen |= fresh
            pending += fresh - self.digests.keys()
        return (name for name in names if name in seen or graph.functions[name].address_taken)

    def piece(self, names: Collection[str]) -> Unit:
        """The file with `names` as its only functions."""
        others, exported = self.digests.keys() - names, set(self._needed_from_outside(names))

        def definition(found: re.Match[bytes]) -> bytes:
            prefix, spelling, signature, _ = found.groups()
            if (name := symbol_name(spelling)) in others and (declared := _DECLARED_PART.match(signature)):
                return b"declare " + _LINKAGE.sub(b"dso_local ", prefix) + b"@" + spelling + declared[0]
            if name in exported:
                return re.sub(
                    rb"^define linkonce", b"define weak", re.sub(rb"^define internal", b"define dso_local", found[0])
                )
            return found[0]

        def unless_declared(found: re.Match[bytes], otherwise: bytes) -> bytes:
            return otherwise if symbol_name(found.groups()[-1]) in others else found[0]

        text = DEFINITION.sub(definition, self.text)
        text = _ALIAS.sub(lambda found: unless_declared(found, found[1] + b" = external global i8"), text)
        text = _LABEL_ADDRESS.sub(lambda found: unless_declared(found, b"null"), text)
        unit = self.unit
        flags = unit.quiet_flags
        baseline = read_object(*run_compiler(unit.compiler, flags, text, "ir", unit.directory))
        return replace(
            unit, bitcode=front_end_bitcode(unit.compiler, flags, text, "ir", unit.directory), baseline=baseline
        )


def deal(files: Sequence[ProjectFile], shares: Sequence[float], most_bytes: float, seed: int) -> list[list[set[str]]]:
    """For each side and file, its functions. Sides get about their `shares` of at most `most_bytes` of code.

    Functions with one body are dealt as one, and so are the copies of an inline function.
    """
    shared: dict[str, bytes] = {}
    members: dict[bytes, list[tuple[int, str]]] = {}
    sizes: Counter[bytes] = Counter()
    for index, file in enumerate(files):
        for name, digest in file.digests.items():
            if file.unit.baseline.defined[name].binding == "STB_WEAK":
                digest = shared.setdefault(name, digest)
            members.setdefault(digest, []).append((index, name))
            sizes[digest] += file.unit.baseline.functions[name] + 1
    sides: list[list[set[str]]] = [[set() for _ in files] for _ in shares]
    dealt = [0] * len(shares)
    for digest in sorted(members, key=lambda digest: cache_key(seed, digest)):
        if sum(dealt) >= most_bytes and all(dealt):
            break
        side = min(range(len(shares)), key=lambda at: dealt[at] / shares[at])
        dealt[side] += sizes[digest]
        for index, name in members[digest]:
            sides[side][index].add(name)
    return sides
