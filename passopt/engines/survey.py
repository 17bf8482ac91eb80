"""A module's header, its functions, and who calls whom.

What safety rests on comes from an engine's `ModuleFacts`. The printed IR gives the digest and the counts.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from msgspec import Struct


class ModuleHeader(Struct, frozen=True):
    """The settings of a module that the compiler must be told again by flags."""

    triple: str
    abi: str
    shared_library: bool
    code_model: str = ""  # as -mcmodel names it, if the module has one


class FunctionSummary(Struct, frozen=True, array_like=True):
    """What the levers, the checks and the policy know of one function that a module defines."""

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
    context_sensitive: bool  # has assembly or a convention that takes the frame pointer, or asks about its context
    checks_bounds: bool  # by __builtin_object_size
    sets_frame_pointer: bool  # its flags have said whether it keeps one


class PrintedFunction(NamedTuple):
    """A function's definition as LLVM prints it."""

    prefix: bytes  # between `define` and the name
    spelling: bytes  # of the name
    signature: bytes  # the rest of the first line
    body: bytes


class FunctionFacts(NamedTuple):
    """What LLVM says of a function's definition."""

    linkage: int  # as LLVMLinkage numbers them
    section: bytes
    is_interrupt_handler: bool  # by its calling convention
    attributes: bytes  # its own, as LLVM spells them
    calls: Counter[str]  # direct call sites, by callee. Intrinsics may be left out, but for those of CONTEXT_INTRINSIC
    address_taken: bool  # it has a use other than as a callee
    has_assembly: bool


class ModuleFacts(Protocol):
    """The questions that a survey asks an engine about one module."""

    def triple(self) -> bytes: ...

    def flag(self, key: bytes) -> int | bytes | None:
        """Return the value of a module flag, if the module has it as a number or a string."""

    def text(self) -> bytes:
        """Return the module as LLVM prints it, less debug information."""

    def functions(self, printed: Sequence[PrintedFunction]) -> Iterator[FunctionFacts]:
        """Yield the facts of each of the module's definitions, which are `printed` in the same order."""


# LLVM escapes quotes and line breaks in every name and string, so QUOTED always skips exactly one of them.
QUOTED = rb'"[^"]*"'
NAME = rb'@("[^"]*"|[-\w$.]+)'
DEFINITION = re.compile(
    rb'^define ((?>(?:[^@\n"]++|%s)*))%s(\([^\n]*) \{\n(.*?)^\}$' % (QUOTED, NAME), re.MULTILINE | re.DOTALL
)
CONTEXT_INTRINSIC = re.compile(
    r"llvm\.(?:\w*returnaddress|frameaddress|is\.constant|objectsize|va_start|stacksave|coro)"
)

_ESCAPE = re.compile(rb"\\(?:([0-9A-F]{2})|\\)")
_CALL = re.compile(rb" (?:call|invoke) [^@\n]*" + NAME + rb"\(([^\n]*)")
_CONSTANT_ARGUMENT = re.compile(rb" (?:-?\d[\w.+-]*|null|true|false|@[^\s,()]+)[,)]")
_NUMBERING = re.compile(rb"[#!]\d+|@\.str[.\d]*| +; preds = [^\n]*")
_INSTRUCTION = re.compile(rb"^  [%a-z]", re.MULTILINE)
_TAKES_FRAME_POINTER = (b" ghccc ", b" cc11 ", b" cc 11 ")  # Haskell's and Erlang's pass an argument in it
_LABEL_ADDRESS = re.compile(rb"%s|blockaddress\(%s" % (QUOTED, NAME))

_ATTRIBUTE = re.compile(r'"[^"]*"(?:="[^"]*")?|[^\s(]+(?:\([^)]*\))?')
_SETTINGS = ('"', "strictfp", "null_pointer_is_valid", "ssp", "sanitize_", "denormal_")
_HARMLESS_SETTINGS = ('"min-legal-vector-width"', '"frame-pointer"')
_PLACING = ("naked", '"interrupt"', '"signal"', '"cmse_')
_UNPLACED_SECTIONS = (b"", b".text.startup")  # clang itself puts static constructors in the second
_BOUND_LOCALLY = frozenset({b"dso_local", b"hidden", b"protected"})
_LINKAGES = {
    1: "available_externally",
    2: "linkonce",
    3: "linkonce_odr",
    5: "weak",
    6: "weak_odr",
    8: "internal",
    9: "private",
}
_CODE_MODELS: dict[object, str] = dict(enumerate(("tiny", "small", "kernel", "medium", "large")))


def symbol_name(spelling: bytes) -> str:
    """Return the name that `@spelling` stands for."""
    raw = _ESCAPE.sub(lambda code: bytes([int(code[1], 16)]) if code[1] else b"\\", spelling.strip(b'"'))
    return raw.decode(errors="replace")


def keywords(printed: bytes) -> list[bytes]:
    """Return the words of printed IR that stand outside all quotes."""
    return b"".join(printed.split(b'"')[::2]).split()


def module_header(module: ModuleFacts) -> ModuleHeader:
    """Return the module's settings. A triple or an ABI that is no plain word counts as none."""
    triple, abi = (
        each.decode() if isinstance(each, bytes) and re.fullmatch(rb"[\w.-]+", each) else ""
        for each in (module.triple(), module.flag(b"target-abi"))
    )
    shared = module.flag(b"PIC Level") is not None and module.flag(b"PIE Level") is None
    return ModuleHeader(triple, abi, shared, _CODE_MODELS.get(module.flag(b"Code Model"), ""))


@lru_cache(maxsize=256)
def _sorted_attributes(spelt: bytes) -> tuple[frozenset[str], str, bool]:
    """Return a summary's `attributes` and `settings`, and whether one of them places the function."""
    every = _ATTRIBUTE.findall(spelt.decode(errors="replace"))
    others = " ".join(each for each in every if not each.startswith(_SETTINGS))
    settings = " ".join(
        each for each in every if each.startswith(_SETTINGS) and not each.startswith(_HARMLESS_SETTINGS)
    )
    return frozenset(others.split()), settings, any(each.startswith(_PLACING) for each in every)


def _constant_arguments(body: bytes, calls: Counter[str]) -> dict[str, int]:
    """Return the constants passed to each callee but the intrinsics, in the order of their first calls."""
    counts: Counter[str] = Counter()
    for callee, arguments in _CALL.findall(body):
        if not callee.startswith(b"llvm."):
            counts[symbol_name(callee)] += len(_CONSTANT_ARGUMENT.findall(arguments))
    return {name: counts[name] for name in (*counts, *sorted(calls)) if name in calls and not name.startswith("llvm.")}


def survey_module(module: ModuleFacts) -> list[FunctionSummary]:
    """Return a summary of each function that the module defines, in the module's order."""
    text, interposition = module.text(), module.flag(b"SemanticInterposition") == 1
    printed = list(map(PrintedFunction._make, DEFINITION.findall(text)))
    # Neither API tells whether a function is dso_local, or lists the blocks whose addresses are taken.
    labelled = set(_LABEL_ADDRESS.findall(text)) if b"blockaddress(" in text else set()
    summaries = []
    for (prefix, spelling, signature, body), facts in zip(printed, module.functions(printed), strict=True):
        linkage = _LINKAGES.get(facts.linkage, "external")
        if interposition and linkage == "external" and _BOUND_LOCALLY.isdisjoint(keywords(prefix)):
            linkage = "weak"
        attributes, settings, placing = _sorted_attributes(facts.attributes)
        constants = _constant_arguments(body, facts.calls)
        intrinsics = list(filter(CONTEXT_INTRINSIC.match, facts.calls))
        odd_convention = any(each in b" " + prefix or each in body for each in _TAKES_FRAME_POINTER)
        takes_labels = labelled and any(_LABEL_ADDRESS.findall(body))
        summaries.append(
            FunctionSummary(
                name=symbol_name(spelling),
                digest=hashlib.blake2b(_NUMBERING.sub(b"", signature + body), digest_size=12).digest(),
                linkage=linkage,
                instructions=len(_INSTRUCTION.findall(body)),
                blocks=body.count(b"\n\n") + 1,
                arguments=signature.count(b" %"),
                calls={name: facts.calls[name] for name in constants},
                constant_arguments=constants,
                address_taken=facts.address_taken or spelling in labelled,
                attributes=attributes,
                settings=settings,
                placed=placing or facts.is_interrupt_handler or facts.section not in _UNPLACED_SECTIONS,
                context_sensitive=bool(facts.has_assembly or intrinsics or odd_convention or takes_labels),
                checks_bounds=any(name.startswith("llvm.objectsize") for name in intrinsics),
                sets_frame_pointer=b'"frame-pointer"=' in facts.attributes,
            )
        )
    return summaries
