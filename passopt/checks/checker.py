"""Every check, in the one place through which each object passes on its way to the user."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

from passopt.checks.flaw import Flaw, Rules
from passopt.checks.link import Layout, link_flaws
from passopt.checks.machine.code import ARCHITECTURES, Code, Unreadable
from passopt.checks.machine.sources import Origins
from passopt.checks.pairs import Pair, Program
from passopt.checks.secrets import secret_flaw
from passopt.checks.stack import chain_flaws, frame_flaw, lost_jump, may_recur
from passopt.checks.symbols import symbol_flaws
from passopt.compiler.elf import WEAK
from passopt.objects import ObjectFile

_COMPACT_RELOCATIONS = 0x40000014  # SHT_CREL


def reason_not_to_check(baseline: ObjectFile) -> str | None:
    """Return why no candidate could be checked against `baseline`, if none could."""
    if baseline.architecture not in ARCHITECTURES or baseline.elf.order != "<":
        return "passopt checks machine code only for little-endian x86, Arm and RISC-V"
    if any(section.kind == _COMPACT_RELOCATIONS for section in baseline.elf.sections):
        return "passopt cannot read compact relocations"
    return None


class Checker:
    """Compares candidates with one baseline, which it reads only once."""

    def __init__(self, baseline: ObjectFile, rules: Rules) -> None:
        self.rules, self.origins, self._object = rules, Origins(), baseline

    @cached_property
    def _code(self) -> Code:
        return Code(self._object)

    @cached_property
    def baseline(self) -> Program:
        return self._program(self._code)

    def _program(self, code: Code) -> Program:
        return Program(code.symbols, lambda _: code, self.origins)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._code)

    @cached_property
    def recurs(self) -> Callable[[str], bool]:
        """Whether a call to a function may recur in the baseline."""
        return _recursion(self._code)

    def _flaw(self, pair: Pair, recurs: Callable[[str], bool]) -> str | None:
        if self.rules.same_calls and pair.inlined:
            return f"it moves code between {pair.name} and {min(pair.inlined)}, which have sections of their own"
        return lost_jump(pair) or frame_flaw(pair, recurs, self.rules) or secret_flaw(pair, self.rules)

    def compare(
        self, name: str, candidate: Program, reference: Program, recurs: Callable[[str], bool]
    ) -> tuple[Pair | None, str | None]:
        """Return how one function of two programs lines up, and its flaw if it has one."""
        try:
            pair = Pair.of(name, candidate, reference)
            if (reason := self._flaw(pair, recurs)) and (wider := pair.with_partial_inlining) != pair:
                return (pair, reason) if self._flaw(wider, recurs) else (wider, None)
        except Unreadable:
            same = (
                candidate.home(name).content(name) == self._code.content(name) if reference is self.baseline else False
            )
            return None, None if same else f"{name} has code that passopt cannot read"
        return pair, reason

    def flaws(self, built: ObjectFile, linked: bool = True) -> list[Flaw]:
        """Return every reason why `built` cannot stand in for the baseline. Unless `linked`, its size is none."""
        return list(self._flaws(Code(built), linked))

    def _flaws(self, code: Code, linked: bool) -> Iterator[Flaw]:
        yield from symbol_flaws(code, self._code, self.rules)
        candidate, recurs, pairs = self._program(code), _recursion(code), {}
        for name in code.functions:
            if name in self.baseline.functions:  # any other is judged as a part of its callers
                pair, reason = self.compare(name, candidate, self.baseline, recurs)
                if reason:
                    yield Flaw(reason, frozenset({name}))
                elif pair:
                    pairs[name] = pair
        yield from chain_flaws(pairs, recurs, self.rules)
        if linked and self.rules.for_size and self.rules.linked_later:
            yield from link_flaws(Layout(code), self._layout)


def _recursion(code: Code) -> Callable[[str], bool]:
    callees = {}
    for name in code.functions:
        symbol = code.symbols[name]
        if symbol.binding == WEAK and not code.elf.sections[symbol.section].in_group:
            continue  # the program may put unknown code in its place
        with suppress(Unreadable):  # it then counts as unknown code
            callees[name] = code.function(name).callees
    return may_recur(callees)
