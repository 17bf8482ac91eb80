"""Refusing inline assembly that could read a file. It is checked in the IR, where escapes are already undone.

`.incbin` and `.include` need both a directive and a quoted string, and each is ruled out on its own: a statement
must begin with a literal mnemonic or a listed directive, and no quotation mark may reach the assembler.
"""

import re
from collections.abc import Iterator

from passopt.errors import InputError

_DIRECTIVES = (
    *("align", "balign", "p2align", "byte", "short", "hword", "word", "long", "quad", r"inst(\.[nw])?", "insn"),
    *("text", "globl", "global", "weak", "hidden", "type", "size", "set", "symver", r"cfi_\w+", "option"),
    *("syntax", "thumb", "thumb_func", "arm", "ltorg", "arch_extension", "intel_syntax", "att_syntax"),
)
_LABELS = re.compile(rb"(?>(?:\s*+(?>(?:\$\{:uid\}|[\w.]++|\$)+)\s*+:)*)\s*+")
_STATEMENT = re.compile(rb"$|[A-Za-z{#@]|//|/\*|\.(?:%s)(?:\s|$)" % "|".join(_DIRECTIVES).encode())
_SEPARATOR = re.compile(rb"[\n\r;]|\*/")
# LLVM prints a quotation mark or a line end inside a string as an escape, so strings can be skipped like this.
_ASSEMBLY = re.compile(
    rb'"[^"]*"|(?<![-\w$.%@!\\])(asm)(?![-\w$.:])(?:(?: sideeffect| alignstack| inteldialect| unwind)* "([^"]*)")?'
)
_GLOBAL_NAME = re.compile(rb'"[^"\n]*"|@("[^"\n]*"|[-\w$.]+)')
_PLAIN_NAME = re.compile(rb'[\w$.]+|"(?:\\01)?[\w$.]+"')
_OPERAND = re.compile(rb"\$\{?\d")


def _shown(text: bytes) -> str:
    return repr(text.strip()[:60].decode(errors="replace"))


def _templates(ir: bytes) -> Iterator[bytes]:
    for line in ir.split(b"\n"):
        for found in _ASSEMBLY.finditer(line) if b"asm" in line else ():
            if found[1] and found[2] is None:
                raise InputError("the server refuses assembly in a form that it cannot check")
            if found[1]:
                yield re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), found[2])


def check_assembly(ir: bytes) -> None:
    """Raise InputError if a module's assembly could read a file. `ir` must be text that LLVM itself has printed."""
    templates = set(_templates(ir))
    for template in sorted(templates):
        for statement in _SEPARATOR.split(template):
            labels = _LABELS.match(statement)
            assert labels
            if b'"' in statement or b"\\" in statement or not _STATEMENT.match(statement, labels.end()):
                raise InputError(
                    f"the server refuses the assembly {_shown(statement)}: "
                    "it takes instructions and a few directives, and no strings or macros"
                )
    if any(map(_OPERAND.search, templates)):  # an operand may be a symbol, and an odd name is printed in quotes
        for name in _GLOBAL_NAME.findall(ir):
            if name and not _PLAIN_NAME.fullmatch(name):
                raise InputError(f"the server refuses the symbol name {_shown(name)} beside assembly with operands")
