"""Compiling a client's code so that it reads none of the server's files."""

import dataclasses
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

from env_service.compile_options import check_target, compiler_flags
from env_service.limits import ServerLimits
from env_service.server.code_limits import check_functions
from env_service.server.inline_assembly import check_assembly
from env_service.v1.sequence_pb2 import CompileOptions
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import Unit, load_unit
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.storage import write_atomically, write_json

_INPUT = Path("input")
# A diagnostic would quote the file that a line marker or debug information names.
QUIET = ("-w", "-fno-caret-diagnostics")
# Text, because writing bitcode already runs the assembler over a module's own assembly.
AS_TEXT = ("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")


def _check(
    compiler: Compiler,
    flags: Sequence[str],
    code: Path | bytes,
    language: str,
    folder: Path | None,
    limits: ServerLimits,
) -> None:
    try:
        ir, _ = run_compiler(compiler, (*flags, *AS_TEXT), code, language, folder)
    except CompileFailure as failure:
        hint = " (the server reads no files: send what `clang -E` writes)" if "not found" in str(failure) else ""
        raise InputError(f"{failure}{hint}") from failure
    check_functions(ir, limits)
    check_assembly(ir)


def _load_ir(ir: bytes, options: CompileOptions, compiler: Compiler, pool: EnginePool, limits: ServerLimits) -> Unit:
    ir = ir if ir.startswith(BITCODE_MAGIC) else ir.removeprefix(b"\xef\xbb\xbf")
    try:
        triple = pool.read(ir).triple
    except CompileFailure as failure:
        raise InputError(f"the input is not valid IR for LLVM {pool.info.llvm_version}: {failure}") from failure
    check_target(triple)
    flags = (*compiler_flags(options, triple or platform.machine()), *QUIET)
    if triple and options.target and triple.partition("-")[0] != options.target.partition("-")[0]:
        raise InputError(f"the IR is for {triple}, not {options.target}: leave the target out")
    _check(compiler, (*([f"--target={triple}"] if triple else []), *flags), ir, "ir", None, limits)
    return load_unit(ir, flags, compiler, pool, "ir")


def _load_source(
    source: bytes, language: str, options: CompileOptions, compiler: Compiler, pool: EnginePool, limits: ServerLimits
) -> Unit:
    """Clang obeys #include even in preprocessed source, so it gets a file system that holds the input alone."""
    flags = (*compiler_flags(options, platform.machine()), *QUIET)
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        folder = Path(scratch).resolve()
        write_atomically(folder / _INPUT, source)
        only_file = {"type": "file", "name": str(folder / _INPUT), "external-contents": str(folder / _INPUT)}
        overlay = {"version": 0, "fallthrough": False, "use-external-names": False, "roots": [only_file]}
        write_json(folder / "overlay.json", overlay)
        front_end = ("-ivfsoverlay", str(folder / "overlay.json"), "-disable-pragma-debug-crash")
        confined = (*flags, *(word for option in front_end for word in ("-Xclang", option)))
        _check(compiler, confined, _INPUT, language, folder, limits)
        unit = load_unit(_INPUT, confined, compiler, pool, language, folder)
    return dataclasses.replace(unit, flags=flags, directory=None, source_expansion=None)


def load_client_unit(
    code: bytes, language: str, options: CompileOptions, compiler: Compiler, pool: EnginePool, limits: ServerLimits
) -> Unit:
    """`language` is `ir`, `cpp-output` or `c++-cpp-output`. Nothing is assembled until the code has been checked."""
    if language == "ir":
        return _load_ir(code, options, compiler, pool, limits)
    return _load_source(code, language, options, compiler, pool, limits)
