"""Loading a client's code so that it stays within the server's limits and reads none of the server's files."""

import dataclasses
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from env_service.compile_options import check_target, compiler_flags
from env_service.limits import ServerLimits
from env_service.v1.environment_pb2 import Task
from env_service.v1.sequence_pb2 import CompileOptions
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, load_unit
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, LimitError
from passopt.levers.codegen_options import check_options
from passopt.plans.task import FunctionTask
from passopt.storage import write_atomically, write_json

_INPUT = Path("input")
_LARGEST_TASK = 16 << 20
# A diagnostic would quote the file that a line marker or debug information names.
_QUIET = ("-w", "-fno-caret-diagnostics")
# Text, because writing bitcode already runs the assembler over a module's own assembly.
_AS_TEXT = ("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
_STEPS = bytes.maketrans(b"([{)]}", b"\x01\x01\x01\xff\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{)]}"))
# A closing mark may be missing, or each opening one would be followed to the end of the input.
_IR_TEXT = re.compile(rb'"[^"]*+"?|;.*')
_SOURCE_TEXT = re.compile(rb""""(?>(?:[^"\\\n]++|\\.)*)"?|'(?:[^'\\\n]|\\.){1,8}'|//.*|/\*(?>(?:[^*]++|\*(?!/))*)""")
_CHUNK = 1 << 20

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


def _depth(text: bytes) -> int:
    steps, depth, deepest = np.frombuffer(text.translate(_STEPS, _NOT_BRACKETS), np.int8), 0, 0
    for start in range(0, len(steps), _CHUNK):
        depths = depth + steps[start : start + _CHUNK].cumsum(dtype=np.int64)
        depth, deepest = int(depths[-1]), max(deepest, int(depths.max()))
    return deepest


def check_nesting(text: bytes, is_ir: bool, limits: ServerLimits) -> None:
    """Refuse brackets nested past the limit, before LLVM spends stack on them. Strings and comments do not count."""
    if _depth(text) > limits.nesting and _depth((_IR_TEXT if is_ir else _SOURCE_TEXT).sub(b"", text)) > limits.nesting:
        raise LimitError(f"brackets are nested deeper than the limit of {limits.nesting}")


def check_functions(ir: bytes, limits: ServerLimits) -> None:
    """Refuse IR text that defines too many functions. The count is exact for text that LLVM has printed."""
    if (count := ir.count(b"\ndefine ") + ir.startswith(b"define ")) > limits.functions:
        raise LimitError(f"{count} functions are past the limit of {limits.functions}")


@dataclasses.dataclass(frozen=True)
class ClientCodeLoader:
    """The one way by which a client's code reaches the compiler. Nothing is assembled until it has been checked."""

    compiler: Compiler
    pool: EnginePool
    limits: ServerLimits

    def unit(self, code: bytes, language: str, options: CompileOptions) -> Unit:
        """Return the code with its baseline. `language` is `ir`, `cpp-output` or `c++-cpp-output`."""
        if language == "ir":
            return self._load_ir(code, options)
        return self._load_source(code, language, options)

    def task(self, message: Task) -> FunctionTask:
        """Return the function that was sent for an episode. Its features come from its IR, not from the sender."""
        if message.ByteSize() > _LARGEST_TASK:
            raise LimitError(f"the task is larger than the limit of {_LARGEST_TASK >> 20} MiB")
        check_options(message.backend)
        check_target(triple := self.pool.read(message.ir).triple)
        # It runs on the pool's threads, or every call in progress could run a compiler at once.
        self.pool.threads.submit(self._check, (f"--target={triple}", *_QUIET), message.ir, "ir").result()
        if not (slices := self.pool.slices(message.ir, [message.name])):
            raise InputError(f"the task's IR does not define {message.name[:80]!r}")
        return FunctionTask(
            slice=replace(slices[0], bitcode=message.ir, backend=tuple(sorted(set(message.backend)))),
            architecture=message.architecture,
            optimised=message.optimised,
            baseline_code=message.baseline_code,
            frame_limit=message.frame_limit,
            symbols=frozenset(message.symbols),
        )

    def _load_ir(self, ir: bytes, options: CompileOptions) -> Unit:
        ir = ir if ir.startswith(BITCODE_MAGIC) else ir.removeprefix(b"\xef\xbb\xbf")
        try:
            triple = self.pool.read(ir).triple
        except CompileFailure as failure:
            raise InputError(
                f"the input is not valid IR for LLVM {self.pool.info.llvm_version}: {failure}"
            ) from failure
        check_target(triple)
        flags = (*compiler_flags(options, triple or platform.machine()), *_QUIET)
        if triple and options.target and triple.partition("-")[0] != options.target.partition("-")[0]:
            raise InputError(f"the IR is for {triple}, not {options.target}: leave the target out")
        self._check((*([f"--target={triple}"] if triple else []), *flags), ir, "ir")
        return load_unit(ir, flags, self.compiler, self.pool, "ir")

    def _load_source(self, source: bytes, language: str, options: CompileOptions) -> Unit:
        """Compile in a file system that holds only the input, as clang obeys #include even in preprocessed source."""
        flags = (*compiler_flags(options, platform.machine()), *_QUIET)
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            folder = Path(scratch).resolve()
            write_atomically(folder / _INPUT, source)
            only_file = {"type": "file", "name": str(folder / _INPUT), "external-contents": str(folder / _INPUT)}
            overlay = {"version": 0, "fallthrough": False, "use-external-names": False, "roots": [only_file]}
            write_json(folder / "overlay.json", overlay)
            front_end = ("-ivfsoverlay", str(folder / "overlay.json"), "-disable-pragma-debug-crash")
            confined = (*flags, *(word for option in front_end for word in ("-Xclang", option)))
            self._check(confined, _INPUT, language, folder)
            unit = load_unit(_INPUT, confined, self.compiler, self.pool, language, folder)
        return dataclasses.replace(unit, flags=flags, directory=None, source_expansion=None)

    def _check(self, flags: Sequence[str], code: Path | bytes, language: str, folder: Path | None = None) -> None:
        """Print the code as IR, with no pass and no assembler, and refuse it for its functions or its assembly."""
        try:
            ir, _ = run_compiler(self.compiler, (*flags, *_AS_TEXT), code, language, folder)
        except CompileFailure as failure:
            hint = " (the server reads no files: send what `clang -E` writes)" if "not found" in str(failure) else ""
            raise InputError(f"{failure}{hint}") from failure
        check_functions(ir, self.limits)
        check_assembly(ir)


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
    """Raise InputError if a module's assembly could read a file. `ir` must be text that LLVM itself has printed.

    There, escapes are already undone. `.incbin` and `.include` need both a directive and a quoted string, and each is
    ruled out on its own: a statement must begin with a literal mnemonic or a listed directive, and no quotation mark
    may reach the assembler.
    """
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
