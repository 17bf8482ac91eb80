"""What an engine does, and the data that goes to and from it."""

import hashlib
import time
from typing import Literal, Protocol

from msgspec import Struct

from passopt.engines.names import ModuleNames
from passopt.engines.observations import Observations
from passopt.engines.origins import Origin
from passopt.engines.survey import FunctionSummary, ModuleHeader
from passopt.errors import InputError
from passopt.objects.object_file import read_contents

InliningDecision = Literal["always", "never"]
Sites = dict[str, tuple[str, ...]]  # for a caller, the callees to inline into it

# The order of a value's uses steers code generation, so a function that no pass changed keeps its code only with this.
KEEP_USE_ORDER = "-preserve-bc-uselistorder"  # LLVM has it from version 22
BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


class EngineInfo(Struct, frozen=True):
    """Which LLVM an engine holds, and what it can run."""

    name: str
    llvm_version: str
    passes: frozenset[str]  # those of the catalogue that it can run
    substitutes: dict[str, str]  # for each pass that it rejects, what runs in its place, or ""
    runs_modules: bool  # false: it can only add function passes to the compiler's optimised IR
    last_passes: str = ""  # what it adds to each function's list, from the comma on


class Transform(Struct, frozen=True):
    """A job that runs each function's passes, and then a module pipeline."""

    functions: dict[str, str] = {}
    default: str = ""  # for the functions not named
    pipeline: str = ""
    inlining: dict[str, InliningDecision] = {}
    sites: Sites = {}  # those direct calls get `alwaysinline` before `pipeline`, unless they have `noinline`
    attributes: dict[str, dict[str, str]] = {}  # string attributes that functions get first, unless they have that key
    keep: frozenset[str] = frozenset()  # functions and variables that may not be dropped, nor their signatures changed
    frozen: frozenset[str] = frozenset()  # functions that no pass may touch
    backend: tuple[str, ...] | None = None  # some also steer the inliner's costs; None: any will do
    options: tuple[str, ...] = ()  # of LLVM's passes, for this job alone
    function_options: dict[str, tuple[str, ...]] = {}  # more of them, for one function's passes
    analyses: str = ""  # of the module, for the function passes to use
    profile: bytes = b""  # branch counts for pgo-instr-use, in LLVM's indexed format
    uncounted: frozenset[str] = frozenset()  # functions that get none of them
    not_outlined: frozenset[str] = frozenset()  # functions that the machine outliner must leave whole from now on


class Slice(Struct, frozen=True, array_like=True):
    """A module that defines one function and declares what it uses."""

    name: str
    bitcode: bytes
    features: tuple[int, ...]
    backend: tuple[str, ...] = ()  # the options to compile it with
    own_backend: tuple[str, ...] | None = None  # in their place, if they differ only in the passes that they leave out
    attributes: dict[str, str] = {}  # that the function gets, as in a Transform

    def __hash__(self) -> int:
        return hash(self.bitcode)  # a dictionary has none


class Look(Struct, frozen=True, array_like=True):
    """A slice's IR after some passes, not yet compiled."""

    digest: bytes
    bitcode: bytes = b""
    features: tuple[int, ...] = ()
    declared: tuple[str, ...] = ()  # the functions that the passes brought in, such as puts for printf


# Those of the inliner's features that tell of one call, its caller or its callee.
SITE_FEATURE_NAMES = tuple(
    """sroa_savings sroa_losses load_elimination call_penalty call_argument_setup lowered_call_arg_setup
    indirect_call_penalty jump_table_penalty case_cluster_penalty switch_default_dest_penalty switch_penalty
    unsimplified_common_instructions num_loops dead_blocks simplified_instructions constant_args
    constant_offset_ptr_args callsite_cost last_call_to_static_bonus is_multiple_blocks threshold
    callee_basic_block_count callsite_height nr_ctant_params caller_users caller_conditionally_executed_blocks
    caller_basic_block_count callee_conditionally_executed_blocks callee_users""".split()
)


class CallSite(Struct, frozen=True, array_like=True):
    """The calls of one callee in one caller, with the features that SITE_FEATURE_NAMES names."""

    caller: str
    callee: str
    features: tuple[float, ...]


class Measurement(Struct, frozen=True, array_like=True):
    """The result of one try: a slice after some passes, compiled."""

    digest: bytes  # of the IR that was compiled
    size: int = 0  # code, the tables that it made, and unwind data
    code: int = 0
    frame: int = 0  # bytes of stack; 0 where the engine cannot tell
    features: tuple[int, ...] = ()
    symbols: tuple[str, ...] = ()  # that the passes or the code generator brought in, such as memcpy
    content: bytes = b""  # the object
    refused: bool = False  # it failed a check


class Engine(Protocol):
    """One LLVM, inside a worker process. Its methods raise LlvmError where LLVM reports an error."""

    def info(self) -> EngineInfo: ...

    def configure(self, backend: list[str]) -> None:
        """Set back-end options for the rest of the process's life: target machines keep them."""

    def read(self, ir: bytes) -> ModuleHeader:
        """Parse and verify text or bitcode, and return its settings."""

    def survey(self, bitcode: bytes) -> list[FunctionSummary]:
        """Return a summary of each function that the module defines."""

    def names(self, bitcode: bytes) -> ModuleNames:
        """Return the names in a module of a link."""

    def for_merging(self, bitcode: bytes, renamed: dict[str, str]) -> bytes:
        """Return a module that ThinLTO saved, fit for full LTO. Its static symbols, promoted or not, are `renamed`."""

    def joined(self, bitcode: bytes, others: list[bytes], hidden: frozenset[str], keep_debug_info: bool) -> bytes:
        """Return one module for all of these. The symbols named in `hidden` become static, and go if unused."""

    def origins(self, bitcode: bytes) -> list[Origin]:
        """Return where the code of the module's functions comes from, by its debug information."""

    def transform(self, bitcode: bytes, transform: Transform) -> bytes:
        """Return the module's verified bitcode after `transform`."""

    def slices(self, bitcode: bytes, names: list[str]) -> list[Slice]:
        """Return a slice for each of `names` that the module defines."""

    def call_sites(self, bitcode: bytes) -> list[CallSite]:
        """Return what the inliner's advisor says of the module's calls, or nothing if this LLVM has no advisor."""

    def look(self, bitcode: bytes, passes: str, known: list[bytes]) -> Look:
        """Run `passes` on a slice. If the result's digest is `known`, return that alone."""

    def attempt(
        self,
        bitcode: bytes,
        name: str,
        passes: str,
        known: list[bytes],
        own_backend: list[str] | None,
        attributes: dict[str, str],
    ) -> Measurement:
        """Run `passes` on a slice and compile it. If the result's digest is `known`, return that alone."""

    def observe(self, bitcode: bytes, passes: str, kinds: list[str]) -> Observations:
        """Run `passes` on a slice, and return the observations of the result that `kinds` name."""


class LlvmError(Exception):
    """LLVM reported an error, and can go on."""


class Stopwatch:
    """A total of the CPU time that its `with` blocks have taken."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.thread_time()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.thread_time()


IN_LLVM = Stopwatch()

_UNWIND_HEADER_BYTES = 24  # every slice has its own, but an object needs one


def measure_slice(content: bytes) -> tuple[int, int, set[str]]:
    """Return a compiled slice's `size` and `code`, as Measurement counts them, and the names of its symbols."""
    try:
        contents = read_contents(content)
    except InputError as error:
        raise LlvmError(str(error)) from error
    loaded = [each for each in contents.sections if each.loaded and each.role != "note"]
    size = sum(max(0, each.size - _UNWIND_HEADER_BYTES * (each.role == "unwind table")) for each in loaded)
    return size, sum(each.size for each in loaded if each.is_code), {each.name for each in contents.symbols}


def ir_digest(function: bytes) -> bytes:
    """Return the digest by which two tries are known to have given one function's text."""
    return hashlib.blake2b(function, digest_size=8).digest()
