"""What an engine does, and the data that goes to and from it."""

import hashlib
import re
import time
from collections.abc import Iterable
from typing import Literal, Protocol

from msgspec import Struct

from passopt.engines.survey import FunctionSummary

InliningDecision = Literal["always", "never"]

# The order of a value's uses steers code generation, so a function that no pass changed keeps its code only with this.
KEEP_USE_ORDER = "-preserve-bc-uselistorder"  # LLVM has it from version 22
BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


class EngineInfo(Struct, frozen=True):
    name: str
    llvm_version: str
    passes: frozenset[str]  # those of the catalogue that it can run
    substitutes: dict[str, str]  # for each pass that it rejects, what runs in its place, or ""
    runs_modules: bool  # false: it can only add function passes to the compiler's optimised IR


class ModuleHeader(Struct, frozen=True):
    triple: str
    abi: str
    shared_library: bool
    code_model: str = ""  # as -mcmodel names it, if the module has one


class Transform(Struct, frozen=True):
    """Each function's passes, then a module pipeline."""

    functions: dict[str, str] = {}
    default: str = ""  # for the functions not named
    pipeline: str = ""
    inlining: dict[str, InliningDecision] = {}
    keep: frozenset[str] = frozenset()  # inline functions and variables that may not be dropped
    frozen: frozenset[str] = frozenset()  # functions that no pass may touch
    backend: tuple[str, ...] | None = None  # some also steer the inliner's costs; None: any will do
    options: tuple[str, ...] = ()  # of LLVM's passes, for this job alone
    function_options: dict[str, tuple[str, ...]] = {}  # more of them, for one function's passes
    analyses: str = ""  # of the module, for the function passes to use
    profile: bytes = b""  # branch counts for pgo-instr-use, in LLVM's indexed format


class Slice(Struct, frozen=True, array_like=True):
    """A module that defines one function and declares what it uses."""

    name: str
    bitcode: bytes
    features: tuple[int, ...]
    backend: tuple[str, ...] = ()  # the options to compile it with


class Measurement(Struct, frozen=True, array_like=True):
    digest: bytes  # of the IR that was compiled
    size: int = 0  # code, the tables that it made, and unwind data
    code: int = 0
    frame: int = 0  # bytes of stack; 0 where the engine cannot tell
    features: tuple[int, ...] = ()
    symbols: tuple[str, ...] = ()  # that the passes or the code generator brought in, such as memcpy
    content: bytes = b""  # the object
    refused: bool = False  # it failed a check


class Engine(Protocol):
    def info(self) -> EngineInfo: ...

    def configure(self, backend: list[str]) -> None:
        """Set back-end options for the rest of the process's life: target machines keep them."""

    def read(self, ir: bytes) -> ModuleHeader:
        """Parse and verify text or bitcode."""

    def survey(self, bitcode: bytes) -> list[FunctionSummary]: ...

    def transform(self, bitcode: bytes, transform: Transform) -> bytes: ...

    def slices(self, bitcode: bytes, names: list[str]) -> list[Slice]: ...

    def attempt(self, bitcode: bytes, name: str, passes: str, known: list[bytes]) -> Measurement:
        """Run `passes` on a slice and compile it. If the result's digest is `known`, return that alone."""


class LlvmError(Exception):
    """LLVM reported an error, and can go on."""


class Stopwatch:
    """Adds up the CPU time of `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.thread_time()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.thread_time()


IN_LLVM = Stopwatch()

_UNLOADED = (b".rel", b".crel", b".symtab", b".strtab", b".note", b".comment", b".llvm", b".group", b".debug")
_NOT_IN_FILE = (b".bss", b".sbss", b".tbss")
_UNWIND_HEADER_BYTES = 24  # every slice has its own, but an object needs one


def slice_sizes(sections: Iterable[tuple[bytes, int]]) -> tuple[int, int]:
    """Size and code bytes, from a compiled slice's section names and sizes."""
    size = code = 0
    for name, length in sections:
        if name and not name.startswith(_UNLOADED + _NOT_IN_FILE) and not name.endswith(b".attributes"):
            size += max(0, length - _UNWIND_HEADER_BYTES) if name == b".eh_frame" else length
            code += length if name.startswith(b".text") else 0
    return size, code


def ir_digest(function: bytes) -> bytes:
    return hashlib.blake2b(function, digest_size=8).digest()


def module_header(text: bytes) -> ModuleHeader:
    triple = re.search(rb'^target triple = "([\w.-]+)"', text, re.MULTILINE)
    abi = re.search(rb'!"target-abi", !"([\w-]+)"', text)
    model = re.search(rb'!"Code Model", i32 ([0-4])', text)
    return ModuleHeader(
        triple=triple[1].decode() if triple else "",
        abi=abi[1].decode() if abi else "",
        shared_library=b'!"PIC Level"' in text and b'!"PIE Level"' not in text,
        code_model=("tiny", "small", "kernel", "medium", "large")[int(model[1])] if model else "",
    )
