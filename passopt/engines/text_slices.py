"""Slices cut from IR text, for llvmlite, which can neither delete a function's body nor strip debug information."""

import re
from collections.abc import Iterator

from passopt.engines.survey import DEFINITION, NAME, symbol_name

_DEBUG = re.compile(rb"^ +#dbg_[^\n]*\n|^!llvm\.dbg\.cu[^\n]*\n|,? !(?:dbg|DIAssignID|heapallocsite) !\d+", re.M)
_ENTITY = rb'(@(?:"[^"]*"|[-\w$.]+)|%(?:"[^"]*"|[-a-zA-Z$._][-\w$.]*)|[#!]\d+)'
_MENTION = re.compile(_ENTITY)
_LINE = re.compile(rb"^(?:attributes )?" + _ENTITY + rb" = ([^\n]*)", re.MULTILINE)
_DECLARATION = re.compile(rb"^declare [^@\n]*" + NAME + rb"[^\n]*", re.MULTILINE)
_HEADER = re.compile(rb"^(?:target \w+ =|!llvm\.module\.flags =)[^\n]*", re.MULTILINE)
_LINKAGE = re.compile(rb"^(?:private|internal|available_externally|linkonce(?:_odr)?|weak(?:_odr)?) ")
_COMDAT = re.compile(rb',? comdat(?:\(\$(?:"[^"]*"|[^)]*)\))?')
_BODY_ONLY = re.compile(rb" (?:personality|prefix|prologue|![\w.]+ !)[^\n]*")
_VARIABLE = re.compile(rb"(?:^| )(?:global|constant|alias|ifunc) ")
_THREAD_LOCAL = re.compile(rb"thread_local(?:\(\w+\))? ")
_LARGEST_FOLDABLE_CONSTANT = 2048  # characters


def without_debug_info(text: bytes) -> bytes:
    """Return printed IR less its references to debug information."""
    return _DEBUG.sub(b"", text) if b"!llvm.dbg.cu" in text else text


def _locality(qualifiers: bytes) -> bytes:
    return b"dso_local " if re.search(rb"\b(?:private|internal|dso_local|hidden)\b", qualifiers) else b""


def _variable(name: bytes, definition: bytes) -> bytes:
    """Return a global's line in a slice: a declaration, unless it is a small constant, which passes may fold."""
    kind = _VARIABLE.search(definition)
    assert kind, "every global is a variable, an alias or an ifunc"
    qualifiers, rest = definition[: kind.start()] + b" ", definition[kind.end() :]
    foldable = kind[0].strip() == b"constant" and b"extern" not in qualifiers and b"@" not in rest
    if foldable and len(rest) <= _LARGEST_FOLDABLE_CONSTANT:
        return b"%s = available_externally %sconstant %s" % (name, _locality(qualifiers), _COMDAT.sub(b"", rest))
    thread_local = b"".join(_THREAD_LOCAL.findall(qualifiers))
    alignment = b"".join(re.findall(rb", align \d+$", rest))
    return b"%s = external %s%sglobal [0 x i8]%s" % (name, _locality(qualifiers), thread_local, alignment)


def text_slices(text: bytes, names: list[str]) -> Iterator[tuple[str, bytes, bytes]]:
    """Yield the name and text of each function in `names`, and a module of it with only the lines that it needs."""
    lines = {b"@" + found[1]: found[0] for found in _DECLARATION.finditer(text)}
    for found in _LINE.finditer(text):
        if found[1].startswith(b"@"):
            lines[found[1]] = _variable(found[1], found[2])
        else:  # loop metadata points into the debug information
            lines[found[1]] = found[1] + b" = !{}" if re.match(rb"(distinct )?!DI", found[2]) else found[0]
    bodies = {}
    for found in DEFINITION.finditer(text):
        prefix, spelling, signature = found[1], found[2], _COMDAT.sub(b"", found[3])
        bodies[symbol_name(spelling)] = (spelling, b"define %s@%s%s {\n%s}" % (prefix, spelling, signature, found[4]))
        qualifiers = _locality(prefix) + _LINKAGE.sub(b"", prefix).replace(b"dso_local ", b"")
        lines[b"@" + spelling] = b"declare %s@%s%s" % (qualifiers, spelling, _BODY_ONLY.sub(b"", signature))
    header = _HEADER.findall(text)
    order = {name: index for index, name in enumerate(lines)}
    for name in filter(bodies.__contains__, names):
        spelling, function = bodies[name]
        needed, pending = {b"@" + spelling}, [function, *header]
        while pending:
            for mention in _MENTION.findall(pending.pop()):
                if mention in lines and mention not in needed:
                    needed.add(mention)
                    pending.append(lines[mention])
        # Types come first, since a function's text cannot use one ahead of its definition.
        used = sorted(needed - {b"@" + spelling}, key=lambda mention: (not mention.startswith(b"%"), order[mention]))
        yield name, function, b"\n".join([*header, *(lines[mention] for mention in used), function])
