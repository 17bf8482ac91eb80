"""Exclusions in Rust. Most functions are inlined before any IR is saved, so line tables say where their code went."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from passopt.engines.origins import Origin
from passopt.objects.demangle import demangle

_ESCAPES = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}
_ESCAPE = re.compile(rf"\$(?:u([0-9a-f]{{2,5}})|({'|'.join(_ESCAPES)}))\$")
_HASH = re.compile(r"(::h[0-9a-f]{16})?( \(\..*\))?$")
_ARGUMENTS = re.compile(r"(?:(?<=\w)|::(?!<impl ))<[^<>]*>")
_IMPL = re.compile(r"(?:.*::)?<(?:impl )?(.*?)(?: (?:as|for) (.*))?>(::.*)")


def _readable(symbol: str) -> str:
    """Return the path of a symbol in either of Rust's manglings. The legacy one is C++'s, with escapes and a hash."""
    name = _HASH.sub("", demangle(symbol), count=1)
    if symbol.startswith("_ZN"):
        name = re.sub(r"(?<![^:])_\$", "$", name).replace("..", "::")
        name = _ESCAPE.sub(lambda code: chr(int(code[1], 16)) if code[1] else _ESCAPES[code[2]], name)
    return name


def _paths(name: str) -> set[str]:
    """Return a path with no generic arguments. That of a method is given under its type, and under its trait."""
    name = name.replace("->", "")
    while (shorter := _ARGUMENTS.sub("", name)) != name:
        name = shorter
    if not (method := _IMPL.fullmatch(name)):
        return {name}
    return {re.sub(r"^(&|mut |dyn )*", "", owner) + method[3] for owner in method.group(1, 2) if owner}


def matches(pattern: str, symbol: str) -> bool:
    """Return whether `pattern` is a run of whole segments in the symbol's path, such as a module, type or function."""
    written = pattern.strip().removesuffix("()").removeprefix("crate::").removeprefix("::")
    if fnmatchcase(symbol, written) or symbol == written.rpartition("::")[2]:  # #[no_mangle] drops the path
        return True
    wanted = min(_paths(written), key=lambda path: written.find(path.partition("::")[0]))
    return any(fnmatchcase(f"::{path}::", f"*::{wanted}::*") for path in _paths_of(symbol))


@cache
def _paths_of(symbol: str) -> set[str]:
    name = _readable(symbol)
    module = re.match(r"([\w:]+)::<impl ", name)  # the legacy mangling has the module of such a method
    return _paths(name) | ({module[1]} if module else set())


def excluded_origins(origins: Sequence[Origin], patterns: Sequence[str], files: frozenset[Path]) -> list[Origin]:
    """Return the origins that a pattern matches. Those of excluded `files` come too, with no callees."""
    named = {symbol for symbol in {each.symbol for each in origins} if any(matches(one, symbol) for one in patterns)}
    by_file = (each for each in origins if each.symbol not in named and Path(each.file) in files)
    return [
        *(each for each in origins if each.symbol in named),
        *(Origin(each.symbol, each.file, each.holder, frozenset()) for each in by_file),
    ]
