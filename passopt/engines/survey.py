"""A module's functions and who calls whom, read from its IR text."""

import hashlib
import re
from collections import Counter

from msgspec import Struct


class FunctionSummary(Struct, frozen=True, array_like=True):
    name: str
    digest: bytes  # of the body, whatever the function and the rest of the module are called
    linkage: str  # `weak` also where a shared library's function can be interposed
    instructions: int
    blocks: int
    arguments: int
    calls: dict[str, int]  # direct call sites, by callee
    constant_arguments: dict[str, int]  # passed at those sites
    address_taken: bool
    attributes: frozenset[str]
    settings: str  # CPU features and floating-point modes: code moves only between functions that agree on them
    placed: bool  # by the programmer: in a section, naked, or an interrupt handler
    context_sensitive: bool  # has assembly, or asks about its frame, its caller or what is constant
    checks_bounds: bool  # by __builtin_object_size


NAME = rb'@("[^"]*"|[-\w$.]+)'
DEFINITION = re.compile(rb"^define ([^@\n]*)" + NAME + rb"(\([^\n]*) \{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
REFERENCE = re.compile(NAME)
_ESCAPE = re.compile(rb"\\(?:([0-9A-F]{2})|\\)")
_GROUP = re.compile(rb"^attributes #(\d+) = \{ (.*) \}$", re.MULTILINE)
_STRING = re.compile(rb' x i8\] c"[^"]*"')
_CALL = re.compile(rb" (?:call|invoke) [^@\n]*" + NAME + rb"\(([^\n]*)")
_CONSTANT_ARGUMENT = re.compile(rb" (?:-?\d[\w.+-]*|null|true|false|@[^\s,()]+)[,)]")
_NUMBERING = re.compile(rb"[#!]\d+|@\.str[.\d]*| +; preds = [^\n]*")
_INSTRUCTION = re.compile(rb"^  [%a-z]", re.MULTILINE)
_SETTING = re.compile(
    rb'"[^"]*"(?:="[^"]*")?|\b(?:strictfp|null_pointer_is_valid|ssp\w*|sanitize_\w+)\b|\bdenormal_\w+\([^)]*\)'
)
_HARMLESS_SETTINGS = (b'"min-legal-vector-width"', b'"frame-pointer"')
# Clang itself puts static constructors in .text.startup.
_PLACED = re.compile(rb' section "(?!\.text\.startup")|\bnaked\b|"(?:interrupt|signal|cmse_\w+)"|_(?:intr|signal)cc ')
_CONTEXT = re.compile(
    rb" asm |blockaddress|@llvm\.(?:\w*returnaddress|frameaddress|is\.constant|objectsize|va_start|stacksave|coro)"
)
_LINKAGES = {b"private", b"internal", b"available_externally", b"linkonce", b"linkonce_odr", b"weak", b"weak_odr"}


def symbol_name(spelling: bytes) -> str:
    """The name that `@spelling` stands for."""
    raw = _ESCAPE.sub(lambda code: bytes([int(code[1], 16)]) if code[1] else b"\\", spelling.strip(b'"'))
    return raw.decode(errors="replace")


def survey_module(text: bytes) -> list[FunctionSummary]:
    groups = dict(_GROUP.findall(text))
    code = _STRING.sub(b"", text)  # a string may hold anything, such as a megabyte of prose about calls
    mentions = Counter(REFERENCE.findall(code))
    call_sites = Counter(callee for callee, _ in _CALL.findall(code))
    interposition = b'!"SemanticInterposition", i32 1' in text
    summaries = []
    for prefix, spelling, signature, body in DEFINITION.findall(text):
        attributes = b" ".join(groups.get(number, b"") for number in re.findall(rb" #(\d+)", signature))
        calls: Counter[str] = Counter()
        constants: Counter[str] = Counter()
        for callee, arguments in _CALL.findall(body):
            if not callee.startswith(b"llvm."):
                calls[symbol_name(callee)] += 1
                constants[symbol_name(callee)] += len(_CONSTANT_ARGUMENT.findall(arguments))
        settings = [found for found in _SETTING.findall(attributes) if not found.startswith(_HARMLESS_SETTINGS)]
        linkage = first if (first := prefix.split()[0]) in _LINKAGES else b"external"
        if interposition and linkage == b"external" and not re.search(rb"dso_local|hidden|protected", prefix):
            linkage = b"weak"
        summaries.append(
            FunctionSummary(
                name=symbol_name(spelling),
                digest=hashlib.blake2b(_NUMBERING.sub(b"", signature + body), digest_size=12).digest(),
                linkage=linkage.decode(),
                instructions=len(_INSTRUCTION.findall(body)),
                blocks=body.count(b"\n\n") + 1,
                arguments=signature.count(b" %"),
                calls=dict(calls),
                constant_arguments=dict(constants),
                address_taken=mentions[spelling] > call_sites[spelling] + 1,
                attributes=frozenset(_SETTING.sub(b"", attributes).decode(errors="replace").split()),
                settings=b" ".join(settings).decode(errors="replace"),
                placed=bool(_PLACED.search(b" ".join((prefix, signature, attributes)))),
                context_sensitive=bool(_CONTEXT.search(body)),
                checks_bounds=b"@llvm.objectsize" in body,
            )
        )
    return summaries
