"""Every check, in the one place through which each object passes on its way to the user."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from passopt.cache import Cache, cache_key, code_identity
from passopt.checks.flaw import Flaw, Rules
from passopt.checks.link import LinkLayout, link_flaws
from passopt.checks.machine.code import Code, Unreadable
from passopt.checks.machine.operations import INDIRECT
from passopt.checks.machine.sources import Origins
from passopt.checks.pairs import Pair, Program
from passopt.checks.secrets import secret_flaw
from passopt.checks.speed import speed_flaw
from passopt.checks.stack import chain_flaws, frame_flaw, hidden_callee, lost_jump, may_recur
from passopt.checks.symbols import symbol_flaws, users
from passopt.objects.contents import Processor
from passopt.objects.object_file import ObjectFile


def reason_not_to_check(baseline: ObjectFile) -> str | None:
    """Return why no candidate could be checked against `baseline`, if none could."""
    if baseline.architecture not in tuple(Processor) or not baseline.contents.little_endian:
        return "passopt checks machine code only for little-endian x86, Arm and RISC-V, and for wasm32"
    return f"passopt cannot read {baseline.contents.unreadable}" if baseline.contents.unreadable else None


class Checker:
    """Compares candidates with one baseline, which it reads only once."""

    def __init__(self, baseline: ObjectFile, rules: Rules, cache: Cache | None = None) -> None:
        self.rules, self.origins, self._object, self._cache = rules, Origins(), baseline, cache
        self._verdicts: dict[bytes, str] = {}

    @cached_property
    def baseline_code(self) -> Code:
        """The machine code of the baseline."""
        return self.read(self._object)

    def read(self, built: ObjectFile) -> Code:
        """Return an object's machine code as the checks see it."""
        return Code(built, self.rules.never_returning)

    @cached_property
    def baseline(self) -> Program:
        return self._program(self.baseline_code)

    def _program(self, code: Code) -> Program:
        return Program(code.symbols, lambda _: code, self.origins)

    @cached_property
    def _layout(self) -> LinkLayout:
        return LinkLayout(self.baseline_code)

    @cached_property
    def recurs(self) -> Callable[[str], bool]:
        """A test of whether a call to a function may recur in the baseline."""
        return _recursion(self.baseline_code)

    def _flaw(self, pair: Pair, recurs: Callable[[str], bool]) -> Flaw | None:
        blamed = frozenset({pair.name})
        if self.rules.same_calls and (moved := pair.inlined or self._no_longer_named(pair)):
            return Flaw(f"it moves code between {pair.name} and {min(moved)}, which have sections of their own", blamed)
        if moved := pair.inlined and pair.inlined & (self.rules.placed | self.rules.excluded):
            return Flaw(f"it moves code between {pair.name} and {min(moved)}, which is placed or excluded", blamed)
        if reason := lost_jump(pair):
            return Flaw(reason, blamed)
        if reason := frame_flaw(pair, recurs, self.rules):
            return Flaw(reason, blamed, "stack")
        if reason := hidden_callee(pair):
            return Flaw(reason, blamed)
        if self.rules.keep_speed and (reason := speed_flaw(pair)):
            return Flaw(reason, blamed, "speed")
        return Flaw(reason, blamed, "secrets") if (reason := self._secret_flaw(pair)) else None

    def _secret_flaw(self, pair: Pair) -> str | None:
        """Return the verdict of the slowest check, which is remembered by the code that it reads."""
        if not self.rules.secrets or pair.unchanged:
            return None
        key = ("secrets", self.rules.for_size, self._object.architecture, pair.digests)
        return self.remembered(key, lambda: (secret_flaw(pair, self.rules) or "", True)) or None

    def remembered(self, parts: object, verdict: Callable[[], tuple[str, bool]]) -> str:
        """Return a stored verdict, or else a new one. That is stored if it says that `parts` were all that it read."""
        key = cache_key(code_identity(), parts)
        if key not in self._verdicts:
            if stored := self._cache and self._cache.get(key):
                return stored[1:].decode()
            found, complete = verdict()
            if not complete:
                return found
            self._verdicts[key] = found
            if self._cache:
                self._cache.put(key, f":{found}".encode(errors="replace"))
        return self._verdicts[key]

    def _no_longer_named(self, pair: Pair) -> set[str]:
        ours, theirs = ({*map(self.baseline_code.canonical, names)} for names in pair.named)
        return (theirs - ours - {pair.name, *pair.calls[0].sites}) & self.baseline_code.symbols.keys()

    def compare(
        self, name: str, candidate: Program, reference: Program, recurs: Callable[[str], bool]
    ) -> tuple[Pair | None, Flaw | None]:
        """Return how one function of two programs lines up, and its flaw if it has one."""
        try:
            pair = Pair.of(name, candidate, reference)
            if (flaw := self._flaw(pair, recurs)) and (wider := pair.with_partial_inlining) != pair:
                return (pair, flaw) if self._flaw(wider, recurs) else (wider, None)
        except Unreadable:
            same = (
                candidate.home(name).content(name) == self.baseline_code.content(name)
                if reference is self.baseline
                else False
            )
            return None, None if same else Flaw(f"{name} has code that passopt cannot read", frozenset({name}))
        return pair, flaw

    def flaws(self, built: ObjectFile, linked: bool = True) -> list[Flaw]:
        """Return every reason why `built` cannot replace the baseline. Its size in a link counts only if `linked`."""
        return list(self._flaws(self.read(built), linked))

    def _flaws(self, code: Code, linked: bool) -> Iterator[Flaw]:
        yield from (replace(flaw, kind="symbols") for flaw in symbol_flaws(code, self.baseline_code, self.rules))
        candidate, recurs, pairs = self._program(code), _recursion(code), {}
        unseen = {name for name in code.functions if name not in self.baseline.functions}
        for name in code.functions:
            if name in self.baseline.functions:  # any other is checked as a part of its callers
                pair, flaw = self.compare(name, candidate, self.baseline, recurs)
                unseen -= pair.inlined if pair else set()
                if flaw:
                    yield flaw
                elif pair:
                    pairs[name] = pair
        yield from (_unseen(code, name) for name in sorted(unseen))
        yield from chain_flaws(pairs, recurs, self.rules)
        if linked and self.rules.for_size and self.rules.linked_later:
            yield from (replace(flaw, kind="link size") for flaw in link_flaws(LinkLayout(code), self._layout))


def _recursion(code: Code) -> Callable[[str], bool]:
    """Return a test of whether a call to a function may recur in `code`."""
    if any(each.kind == "indirect function" for each in code.contents.symbols):
        return lambda _: True  # a call to one cannot be told from a call to its neighbour
    # The program may put unknown code in the place of these, under any of their names.
    replaceable = {
        code.function_at(each.section, each.value)
        for each in code.symbols.values()
        if each.binding == "weak" and not code.contents.sections[each.section].in_group
    }
    callees = {name: {INDIRECT} for name in code.functions}
    for name in callees.keys() - replaceable:
        with suppress(Unreadable):  # it then counts as unknown code
            callees[name] = code.function(name).callees
    return may_recur(callees)


def _unseen(code: Code, name: str) -> Flaw:
    """Return the flaw of a function that the baseline lacks, and that none of the others calls by name."""
    place = code.symbols[name].section, code.symbols[name].value
    blamed = users(code, lambda _, each: (each.symbol.section, each.symbol.value + each.addend) == place)
    return Flaw(f"it keeps {name}, which cannot be compared with the baseline", blamed | {name})
