"""A candidate asks no more of the linker and the memory map than the baseline does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from passopt.checks.flaw import Flaw, Rules
from passopt.checks.machine.code import Code, Unreadable
from passopt.objects.contents import COMMON, Contents, Relocation, Symbol
from passopt.objects.object_file import MACHINE_OUTLINED

_NUMBER = re.compile(r"(offset|value|amount)=-?\d+")  # other functions move what these point to
_TEMPERATURE = re.compile(r"^\.text\.(hot|unlikely)\.")


def users(code: Code, wanted: Callable[[int, Relocation], bool]) -> frozenset[str]:
    """Return the functions that have a `wanted` relocation, or refer to code or data that has one."""
    contents, names, data = code.contents, set(), set()
    for section, relocations in contents.relocations.items():
        for each in relocations:
            if wanted(section, each):
                names.add(code.function_at(section, each.offset))
                data.add(section)
    data = {section for section in data if not contents.sections[section].is_code}
    shared = {name for name in names if name and name.startswith(MACHINE_OUTLINED)}
    for section, relocations in contents.relocations.items() if data or shared else ():
        found = (each for each in relocations if each.symbol.section in data or each.symbol.name in shared)
        names.update(code.function_at(section, each.offset) for each in found)
    return frozenset(name for name in names - shared if name)


def _naming(code: Code, symbols: set[str]) -> frozenset[str]:
    return users(code, lambda _, each: each.symbol.name in symbols)


def _exports(candidate: Code, baseline: Code) -> Iterator[Flaw]:
    owners: dict[tuple[int, int], tuple[int, int]] = {}
    for name, old in baseline.object.defined.items():
        if old.binding == "local":
            continue
        new = candidate.object.defined.get(name)
        if new is None or (new.binding, new.visibility) != (old.binding, old.visibility):
            yield Flaw(f"it changes the exported symbol {name}", _naming(baseline, {name}))
        elif old.is_function and owners.setdefault(new.address, old.address) != old.address:
            yield Flaw(f"it gives {name} the address of another function", frozenset({name}))


def _interface(candidate: Code, baseline: Code) -> Iterator[Flaw]:
    for part in candidate.contents.changes_from(baseline.contents):
        symbol = {(baseline.contents.interface.get(part) or candidate.contents.interface[part])[0]} - {""}
        yield Flaw(f"it changes {part}", _naming(candidate, symbol) | _naming(baseline, symbol))


def _ram(contents: Contents) -> int:
    common = sum(each.size for each in contents.symbols if each.section == COMMON)
    return common + sum(section.size for section in contents.sections if section.in_ram)


def _in_ram(contents: Contents) -> list[Symbol]:
    return [each for each in contents.symbols if each.section > 0 and contents.sections[each.section].in_ram]


def _more_ram(candidate: Code, baseline: Code) -> Iterator[Flaw]:
    if (more := _ram(candidate.contents) - _ram(baseline.contents)) > 0:
        before = {each.name: each.size for each in _in_ram(baseline.contents)}
        grown = {each for each in _in_ram(candidate.contents) if each.size > before.get(each.name, 0)}
        sections = {each.section for each in grown or _in_ram(candidate.contents)}
        blamed = users(
            candidate, lambda _, r: r.symbol in grown or (r.symbol.kind == "section" and r.symbol.section in sections)
        )
        yield Flaw(f"it needs {more} more bytes of RAM", blamed)


def _kind(code: Code, section: int, relocation: Relocation) -> tuple[int, bool, bool] | None:
    """Return what a relocation asks of the linker, or None if it stays within its section or is only a hint."""
    holder, symbol = code.contents.sections[section], relocation.symbol
    if not (symbol.name or symbol.section) or (symbol.section == section and symbol.binding == "local"):
        return None
    return code.instruction_set.alike_relocations.get(relocation.kind, relocation.kind), holder.is_code, holder.in_ram


def _new_relocations(candidate: Code, baseline: Code) -> Iterator[Flaw]:
    ours, theirs = (
        {_kind(code, section, each) for section, found in code.contents.relocations.items() for each in found}
        for code in (candidate, baseline)
    )
    if new := ours - theirs - {None}:
        blamed = users(candidate, lambda section, each: _kind(candidate, section, each) in new)
        yield Flaw("it has a kind of relocation that the baseline lacks", blamed)


def _moved(candidate: Code, baseline: Code, rules: Rules) -> Iterator[Flaw]:
    def place(section: str) -> str:
        """Return the name to compare. For speed it lacks `hot` or `unlikely`, unless a script places functions."""
        return section if rules.for_size or rules.same_calls else _TEMPERATURE.sub(".text.", section).rstrip(".")

    by_section = defaultdict(set)
    for name, ours in candidate.symbols.items():
        if (theirs := baseline.symbols.get(name)) and not name.startswith(MACHINE_OUTLINED):
            section = candidate.contents.sections[ours.section].name
            if place(section) != place(baseline.contents.sections[theirs.section].name):
                by_section[section].add(name)
    for section, names in by_section.items():
        yield Flaw(f"it moves {min(names)} to the section {section}", frozenset(names))


def _sharing_code(code: Code, name: str) -> dict[str, set[str]]:
    """Return each piece of outlined code that `name` has, as text, with all the functions that have it."""
    texts = dict.fromkeys(code.symbols, "")
    for each in texts:
        with suppress(Unreadable):
            texts[each] = "".join(map(repr, code.function(each).operations[:-1]))
    pieces = (
        text for each, text in texts.items() if each.startswith(MACHINE_OUTLINED) and text and text in texts[name]
    )
    return {piece: {each for each in code.functions if piece in texts[each]} for piece in pieces}


def _changing_outlining(candidate: Code, baseline: Code, name: str) -> frozenset[str]:
    """Return the functions that share a piece of `name` in only one object, or if there are none all that share any."""
    ours, theirs = _sharing_code(candidate, name), _sharing_code(baseline, name)
    pieces = ours.keys() ^ theirs.keys() or ours.keys()
    return frozenset(each for piece in pieces for side in (ours, theirs) for each in side.get(piece, ()))


def _same_operations(candidate: Code, baseline: Code, name: str) -> bool:
    """Return whether a function does the same in both, register by register. Its bytes may hold other addresses."""
    try:
        return len({_NUMBER.sub("", repr(code.function(name).operations)) for code in (candidate, baseline)}) == 1
    except Unreadable:
        return candidate.content(name) == baseline.content(name)


def _changed(candidate: Code, baseline: Code, rules: Rules) -> Iterator[Flaw]:
    """Yield each placed or excluded function that is not as the compiler made it.

    An excluded one must keep its size too, though what the machine outliner takes from it depends on all the others.
    """
    for name in sorted((rules.excluded | rules.placed) & candidate.symbols.keys() & baseline.symbols.keys()):
        excluded = name in rules.excluded
        resized = excluded and candidate.symbols[name].size != baseline.symbols[name].size
        if resized or not _same_operations(candidate, baseline, name):
            blamed = _changing_outlining(candidate, baseline, name) | {name}
            yield Flaw(f"it changes the {'excluded' if excluded else 'placed'} function {name}", blamed)


def symbol_flaws(candidate: Code, baseline: Code, rules: Rules) -> Iterator[Flaw]:
    """Yield each way in which the candidate could fail a link, or a memory map, that the baseline passes."""
    yield from _changed(candidate, baseline, rules)
    # Firmware may have no memcpy, and a C99 inline function may have no external definition.
    new = candidate.object.undefined - baseline.object.undefined
    if needed := {name for name in new if not (rules.linkable and rules.linkable(name))}:
        yield Flaw(f"it needs the symbol {min(needed)}, which the baseline does not", _naming(candidate, needed))
    for check in (_exports, _interface, _more_ram, _new_relocations):
        yield from check(candidate, baseline)
    yield from _moved(candidate, baseline, rules)
