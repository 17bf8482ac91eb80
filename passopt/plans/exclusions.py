"""The code that a user has excluded: what patterns match, and what a matched function takes with it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from passopt.compiler.command import LANGUAGES

if TYPE_CHECKING:
    from passopt.plans.builder import Builder
    from passopt.plans.call_graph import CallGraph

_MOST_FILES_SEARCHED = 20_000
_WILDCARD = re.compile(r"[*?[]")
# What may follow a C++ name. Only a template shows its return type before it.
_CXX_FORMS = ("{}", "{}(*", "{}<*", "* {}<*", "{}[[]abi:*")
_FUNCTION_NAME = re.compile(r".*(operator|[(<]).*|([\w$*?~.:]|\[[^]]+\])+")
_FILE_NAME = re.compile(r".*\.(c|cc|cpp|cxx|h|hpp|o)")


def _spellings(pattern: str) -> tuple[str, str]:
    """Return a function pattern less its return type, with and without the parameters that it is written with."""
    written = pattern.strip().removesuffix(";")
    declared = re.fullmatch(r"(?:[\w:*&]++ ++[*&]*+)*?(?:::)?([\w$:*?]++) *(\(.*\))?", written)
    if not declared or "operator" in written:
        return written, written
    return declared[1] + ("" if declared[2] in (None, "()", "(void)") else declared[2]), declared[1]


def _without_template_arguments(name: str) -> str:
    while (shorter := re.sub(r"<[^<>]*>|\[abi:\w+\]", "", name)) != name:
        name = shorter
    return name


class FunctionPatterns:
    """Tells whether a symbol is excluded, by its own name or by its C++ name with or without the signature."""

    def __init__(self, patterns: Iterable[str]) -> None:
        spelt = [(pattern, *_spellings(pattern)) for pattern in patterns]
        self._for_symbols = {name for written, _, bare in spelt for name in (written, bare)}
        # In C++, parameters choose an overload.
        self._for_cxx = {name for written, signed, _ in spelt for name in (written, signed) if name[:2] != "_Z"}
        self._wild = set(filter(_WILDCARD.search, self._for_symbols | self._for_cxx))

    def __call__(self, symbol: str) -> bool:
        if symbol in self._for_symbols or any(fnmatchcase(symbol, pattern) for pattern in self._wild):
            return True
        from passopt.objects.demangle import demangle  # a cached rebuild does without it

        if (readable := demangle(symbol)) == symbol:
            return False
        visible = readable.replace("(anonymous namespace)::", "")
        bare = _without_template_arguments(visible)
        names = {readable, visible, bare, bare.partition("(")[0].rpartition(" ")[2]}
        likely = (each for each in self._for_cxx if each in self._wild or any(each in name for name in names))
        return any(
            pattern in names or any(fnmatchcase(name, form.format(pattern)) for name in names for form in _CXX_FORMS)
            for pattern in likely
        )


def can_name_a_function(pattern: str) -> bool:
    """Return whether any function could match `pattern`, whatever the program is."""
    name = _spellings(pattern)[0]
    return bool(_FUNCTION_NAME.fullmatch(name)) and not _FILE_NAME.fullmatch(name)


def spread(
    matched: Iterable[str],
    fixed: Iterable[str],
    source: "CallGraph",
    optimised: "CallGraph",
    inlinings: Iterable[tuple[str, str]],
) -> tuple[set[str], set[str]]:
    """Return the `matched` functions with all that they call, and then those that hold their code or `fixed` code."""
    inlined_into = defaultdict(set)
    for callee, caller in inlinings:
        inlined_into[callee].add(caller)
    for name in optimised.functions.keys() | inlined_into.keys():  # LLVM's copies and parts, such as f.specialized.1
        if name not in source.functions:
            inlined_into[name.partition(".")[0]].add(name)
    excluded: set[str] = set()
    holders, pending = _holders(fixed, inlined_into) | set(fixed), set(matched)
    timed: set[str] = set()
    while pending:
        # What an excluded function calls is part of its timing too.
        excluded |= pending | source.reachable_from(pending)
        timed = _holders(excluded, inlined_into)
        # A call through a pointer may have become a direct one.
        callers = (excluded | timed) & optimised.functions.keys()
        callees = {callee for name in callers for callee in optimised.functions[name].calls}
        pending = {
            name for name in callees & source.functions.keys() if source.functions[name].address_taken
        } - excluded
    return excluded, (holders | timed) & optimised.functions.keys()


def _holders(names: Iterable[str], inlined_into: Mapping[str, set[str]]) -> set[str]:
    found: set[str] = set()
    while names := {caller for name in names for caller in inlined_into.get(name, ())} - found:
        found |= names
    return found


def excluded_functions(builder: "Builder", is_excluded: Callable[[str], bool]) -> set[str]:
    """Return the functions that match, those that they call, and those that hold their code after inlining."""
    unit, source, symbols = builder.unit, builder.source, builder.unit.baseline.defined
    aliased = {each.address for name, each in symbols.items() if each.is_function and is_excluded(name)}
    matched = {
        name for name in source.functions if is_excluded(name) or (name in symbols and symbols[name].address in aliased)
    }
    if not (matched or unit.fixed):
        return matched
    return set(unit.fixed).union(*spread(matched, unit.fixed, source, builder.graph(""), unit.inlinings()))


def _tidy(pattern: str) -> str:
    return os.path.normpath(pattern.strip().replace("\\", "/").rstrip("/") or "\0")


def _names_of(path: Path, folder: Path) -> list[str]:
    relative = Path(os.path.relpath(path, folder))
    return list(map(str, (relative, *relative.parents[:-1], *relative.parts, path)))


def _ignored_by_git(patterns: Sequence[str]) -> Callable[[str], bool]:
    # Other patterns match no more for git than they do here, and a cached rebuild need not load the library.
    if not any(re.search(r"^\s*/|\*\*|\\|\[[:^]", pattern) for pattern in patterns):
        return lambda _: False
    from pathspec import GitIgnoreSpec

    spec = GitIgnoreSpec([])
    for pattern in patterns:
        with suppress(ValueError, re.error):
            spec += GitIgnoreSpec.from_lines([pattern.strip().removeprefix("./")])
    return spec.match_file


class FilePatterns:
    """Tells whether the patterns of one passopt.toml, in `folder`, exclude a source."""

    def __init__(self, patterns: Sequence[str], folder: Path) -> None:
        as_written = (pattern.replace("\\", "/").removeprefix("./").rstrip("/") for pattern in patterns)
        self._patterns, self._folder = {*as_written, *map(_tidy, patterns)} - {""}, folder
        self._ignored = _ignored_by_git(patterns)
        self._places = {Path(os.path.realpath(folder / each)) for each in self._patterns if "\0" not in each}

    def __call__(self, path: Path) -> bool:
        """A pattern names a file or a folder, by its path or its bare name, or as a line of .gitignore does."""
        names = _names_of(path, self._folder)
        return (
            any(fnmatchcase(name, pattern) for pattern in self._patterns for name in names)
            or not self._places.isdisjoint((path, *path.parents))
            or self._ignored(names[0])
        )


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (Path(parent, name) for name in (*files, *folders))


def idle_file_patterns(patterns: Sequence[str], folder: Path) -> list[str]:
    """Return the patterns that match no source under `folder`. A folder of very many files is not searched."""
    idle = {pattern: FilePatterns([pattern], folder) for pattern in patterns if not pattern.startswith("!")}
    for pattern in list(idle):  # it may lead out of the folder
        fixed = _WILDCARD.split(tidy := _tidy(pattern))[0]
        if tidy.startswith(("/", "..")) and os.path.exists(
            folder / (fixed if fixed == tidy else os.path.dirname(fixed))
        ):
            del idle[pattern]
    files = _files_under(folder)
    for path in islice(files, _MOST_FILES_SEARCHED):
        if path.suffix.lower() in LANGUAGES:
            idle = {pattern: matches for pattern, matches in idle.items() if not matches(path)}
        if not idle:
            break
    return [] if next(files, None) else list(idle)
