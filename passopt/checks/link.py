"""A candidate makes no image larger, whichever of its exported symbols a program uses.

A linker keeps the sections that the used symbols reach. So each of the candidate's bytes is paid for with bytes of the
baseline that every such program would have kept, and no byte pays twice.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, reduce
from operator import or_

from passopt.checks.flaw import Flaw
from passopt.checks.machine.code import Code
from passopt.checks.machine.riscv import RISCV_CALLS, RISCV_RELAX, RISCV_UPPER_HALVES
from passopt.objects.contents import Processor

_ALWAYS = ""  # stands for the sections that a linker keeps unasked


class LinkLayout:
    """An object's sections as the linker sees them: what each weighs, and what it keeps alive."""

    def __init__(self, code: Code) -> None:
        self.code, self._contents = code, code.contents
        self.most: Counter[int] = Counter()
        self.least: Counter[int] = Counter()  # after the linker has merged, shared and relaxed all that it may
        self.padded: Counter[int] = Counter()  # with the gaps that alignment may leave
        self.ram = Counter({index: each.size for index, each in enumerate(self._contents.sections) if each.in_ram})
        self.frame_entries: dict[str | None, int] = {}  # the bytes of each function's entry in the unwind table
        self._edges: dict[int | str, set[int | str]] = defaultdict(set)  # an undefined symbol goes by its name
        for index, section in enumerate(self._contents.sections):
            if section.role == "unwind table":
                self._add_frame_entries(index)
            elif section.role == "unwind index":  # the linker merges equal entries
                self.most[section.describes] += section.size
                self._edges[section.describes].update(self._targets(index))
            elif section.loaded:
                self._add(index, section.size, self._relaxed(index, near=True))
                self.most[index] += section.slack
                self._edges[index].update(self._targets(index))
                unit, size = max(1, section.alignment), section.size - self._relaxed(index, near=False)
                self.padded[index] = size and size + -size % unit + (unit - 1) * (not section.is_code)

    def _add(self, index: int, size: int, relaxed: int = 0) -> None:
        self.most[index] += size
        section = self._contents.sections[index]
        self.least[index] += 0 if section.in_group or section.merged else size - relaxed

    def is_shared(self, function: str) -> bool:
        """Return whether the linker keeps one copy of a function for all the files that have it."""
        return self._contents.sections[self.code.symbols[function].section].in_group

    def _targets(self, index: int) -> set[int | str]:
        return {each.symbol.section or each.symbol.name for each in self._contents.relocations.get(index, ())} - {""}

    def _relaxed(self, index: int, near: bool) -> int:
        """Return the bytes that a RISC-V linker takes out of calls within 1 MB, or of all that is `near`."""
        found = self._contents.relocations.get(index, []) if self._contents.processor == Processor.RISCV else []
        marked, saved = {each.offset for each in found if each.kind == RISCV_RELAX}, 0
        for each in found:
            if each.offset in marked and each.kind in RISCV_CALLS:
                place = self._contents.sections[index].offset + each.offset + 4
                (jump,) = struct.unpack_from("<I", self._contents.content, place)
                link_register = (jump >> 7) & 31
                compressible = link_register in ((0, 1) if self._contents.word == 4 else (0,))
                saved += 6 if near and compressible and "c" in self._contents.extensions else 4
            elif each.offset in marked and each.kind in RISCV_UPPER_HALVES:
                saved += 4 * near
        return saved

    def _add_frame_entries(self, index: int) -> None:
        """Give each entry of the unwind table to its function, with which it comes and goes."""
        table, start = self._contents.data(self._contents.sections[index]), 0
        described = {each.offset: each.symbol.section for each in reversed(self._contents.relocations.get(index, ()))}
        while start < len(table):
            size = 4 + struct.unpack_from("<I", table, start)[0]
            if function := described.get(start + 8):
                self._add(function, size)
                self.frame_entries[self.code.function_at(function, 0)] = size
                self._edges[function].update(
                    described[at] for at in range(start + 9, start + size) if described.get(at)
                )
            start += size

    @cached_property
    def roots(self) -> dict[str, set[int]]:
        """The sections that a linker starts from, by the exported symbol that a program may use."""
        sections = self._contents.sections
        # Another file that uses an inline function has its own copy, so this one is there for this file's code.
        used = {target for source, targets in self._edges.items() for target in targets if target != source}
        exported = {
            each.name: {each.section}
            for each in self._contents.symbols
            if each.binding != "local"
            and each.section > 0
            and not (sections[each.section].in_group and each.section in used)
        }
        unasked = {n for n, each in enumerate(sections) if each.retained}
        return exported | {_ALWAYS: unasked}

    def kept_by(self, bits: Mapping[str, int]) -> dict[int | str, int]:
        """Return, for each section and undefined symbol, the bits of the roots that keep it."""
        kept: dict[int | str, int] = defaultdict(int)
        for section in self.roots[_ALWAYS]:
            kept[section] |= bits[_ALWAYS]
        for each in self._contents.symbols:
            if each.name and each.binding != "local" and each.section > 0:
                kept[each.section] |= bits.get(each.name, 0)
        pending = list(kept)
        while pending:
            for target in self._edges.get(source := pending.pop(), ()):
                if kept[source] & ~kept[target]:
                    kept[target] |= kept[source]
                    pending.append(target)
        return kept


def _by_roots(sizes: Counter[int], kept_by: Mapping[int | str, int]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for section, size in sizes.items():
        if roots := kept_by.get(section):
            totals[roots] += size
    return totals


def _after_paying(debts: Mapping[int, int], paid: int, roots: int) -> dict[int, int]:
    """Return the roots that still owe each amount, once `roots` have each had `paid` bytes taken off."""
    left: dict[int, int] = defaultdict(int)
    for amount, owing in debts.items():
        for rest, those in ((amount, owing & ~roots), (amount - paid, owing & roots)):
            if rest > 0 and those:
                left[rest] |= those
    return left


def _unpaid(costs: Counter[int], funds: Counter[int]) -> int:
    """Return the roots that may make an image grow. Both counts are of bytes, by the roots that keep them."""
    costs, funds = costs - funds, funds - costs
    every, unpaid = sorted(funds, key=int.bit_count), 0
    shared = [fund for fund in every if fund.bit_count() > 1]  # a lone root's own fund was spent above
    for roots in sorted(costs, key=int.bit_count, reverse=True):
        debts = {costs[roots]: roots}  # the roots that owe each amount
        found = (fund for fund in (every if roots.bit_count() > 1 else shared) if fund & roots)
        # Bytes that are kept for many of these roots pay for them all at once.
        for fund in sorted(found, key=lambda fund: -(fund & roots).bit_count()):
            owed = max((amount for amount, owing in debts.items() if owing & fund), default=0)
            if paid := min(owed, funds[fund]):
                funds[fund] -= paid
                debts = _after_paying(debts, paid, fund)
            if not debts:
                break
        unpaid = reduce(or_, debts.values(), unpaid)
    return unpaid


def _padding_cause(candidate: LinkLayout, baseline: LinkLayout, growing: Collection[str]) -> set[str]:
    """Return the cheapest function to put back so that the unwind table's last entry loses the padding that it got."""
    ours, theirs = candidate.frame_entries, baseline.frame_entries
    last = next(reversed(ours), None)
    if last not in growing or ours[last] != theirs.get(last, 0) + 4:
        return set()
    odd = [name for name in ours.keys() & theirs.keys() if name and name != last and (ours[name] - theirs[name]) % 8]
    return set(sorted(odd, key=lambda n: (baseline.code.symbols[n].size - candidate.code.symbols[n].size, n))[:1])


def _larger(candidate: LinkLayout, baseline: LinkLayout) -> set[str]:
    ours, theirs = candidate.code.symbols, baseline.code.symbols

    def grew(name: str) -> bool:
        new, old = (code.contents.sections[code.symbols[name].section] for code in (candidate.code, baseline.code))
        return ours[name].size + max(0, new.slack - old.slack) > theirs[name].size

    return {name for name in candidate.code.functions if name not in theirs or grew(name)}


def link_flaws(candidate: LinkLayout, baseline: LinkLayout) -> Iterator[Flaw]:
    """Yield a flaw for the exported symbols whose use could make an image larger than with the baseline."""
    # Symbols of one section come and go together, so they share a bit.
    places = {name: frozenset(sections) for name, sections in baseline.roots.items()}
    numbers = {place: 1 << number for number, place in enumerate(dict.fromkeys(places.values()))}
    bits = {name: numbers[place] for name, place in places.items()}
    ours, theirs = candidate.kept_by(bits), baseline.kept_by(bits)
    growing = 0
    for key, roots in ours.items():  # what it newly refers to may be of any size
        growing |= roots & ~theirs.get(key, 0) if isinstance(key, str) else 0
    weights = (candidate.most, baseline.most), (candidate.least, baseline.least), (candidate.padded, baseline.padded)
    if any(costs.total() > funds.total() for costs, funds in weights):  # with no --gc-sections
        yield Flaw(
            "it is smaller only in what a linker shares or merges, so a link might have grown",
            frozenset(name for name in _larger(candidate, baseline) if not candidate.is_shared(name)),
        )
        return
    for costs, funds in (*weights, (candidate.ram, baseline.ram)):
        growing |= _unpaid(_by_roots(costs, ours), _by_roots(funds, theirs))
    if growing:
        root = min((name for name in bits if bits[name] & growing), key=lambda name: (not name, name))
        code = candidate.code
        used = [name for name in code.functions if ours.get(code.symbols[name].section, 0) & growing]
        larger = _larger(candidate, baseline).intersection(used)
        blamed = larger or _padding_cause(candidate, baseline, used) or {n for n in used if bits.get(n, 0) & growing}
        yield Flaw(f"a program that uses only {root or 'its constructors'} might link larger", frozenset(blamed))
