"""A translation unit: its IR, its baseline, and the user's compiler to write objects from IR."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from passopt.backend import flags as backend_flags
from passopt.backend import taken_by
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, LimitError
from passopt.flags import LANGUAGES, frame_report_flags, level_of, without_side_effects
from passopt.objects import ObjectFile, read_object
from passopt.storage import read_bytes
from passopt.supervision import run_supervised
from passopt.toolchain import Compiler

MAX_INPUT_BYTES = 256 << 20
_COMPILER_SECONDS = 1800

_NO_PASSES = ("-Xclang", "-disable-llvm-passes")
_FRAME = re.compile(r":([^:\n]*)\t(\d+)\t\w+$", re.MULTILINE)  # after the path, which may hold any character
_OUT_OF_ROOM = re.compile(rb"^LLVM ERROR: out of memory|std::bad_alloc'$|: File too large$", re.MULTILINE)
_NOT_AN_OBJECT = re.compile(r"-(E|S|M|MM|emit-llvm|fsyntax-only|flto(=.*)?|o)")


def read_frames(report: Path) -> dict[str, int]:
    text = report.read_bytes().decode(errors="replace") if report.exists() else ""
    return {name: int(size) for name, size in _FRAME.findall(text)}


def run_compiler(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> tuple[bytes, dict[str, int]]:
    """What `compiler -c` writes, and the stack frames in it. Its first error becomes a CompileFailure."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        output, report = Path(scratch, "out.o"), Path(scratch, "out.su")
        if isinstance(source, bytes):
            content, source = source, Path(scratch, "in")
            if language == "ir":  # zig cc refuses `-x ir`, but goes by the suffix as clang does
                source, language = source.with_suffix(".bc" if content.startswith(BITCODE_MAGIC) else ".ll"), "none"
            source.write_bytes(content)
        named = f"./{source}" if str(source).startswith(("-", "@")) else str(source)
        command = [*compiler.command, *flags, *compiler.last_flags, "-Qunused-arguments", "-fno-color-diagnostics"]
        if "-emit-llvm" not in flags:  # the report would put source locations into the IR, which slow every pass
            command += frame_report_flags(report)
        command += ["-fno-crash-diagnostics", "-c", "-x", language, named]
        try:
            done = run_supervised([*command, "-o", str(output)], directory, _COMPILER_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise CompileFailure("timeout", f"{compiler.name} ran past {_COMPILER_SECONDS} s") from error
        except OSError as error:
            raise CompileFailure("error", f"cannot run {compiler.name}: {error}") from error
        if done.returncode or not output.exists():
            if done.returncode == -signal.SIGXFSZ or _OUT_OF_ROOM.search(done.stderr):
                raise CompileFailure("memory", f"{compiler.name} ran out of memory, or of room for its output")
            lines = done.stderr.decode(errors="replace").replace(f"{scratch}/", "").strip().splitlines()
            first = next((line for line in lines if "error" in line), f"{compiler.name} wrote no object")
            raise CompileFailure("error" if done.returncode in (0, 1) else "crash", first[:500])
        return output.read_bytes(), read_frames(report)


@dataclass(frozen=True)
class Unit:
    name: str
    compiler: Compiler
    flags: tuple[str, ...]
    bitcode: bytes  # as the front end made it, before any pass
    baseline: ObjectFile
    directory: Path | None = None  # where the compiler runs

    def _from_ir(self, bitcode: bytes, *more: str, backend: Sequence[str] = ()) -> tuple[bytes, dict[str, int]]:
        flags = (
            *backend_flags(backend),
            *without_side_effects(self.flags),
            "-w",
            *more,
        )  # the user's come last, and win
        try:
            return run_compiler(self.compiler, flags, bitcode, "ir", self.directory)
        except CompileFailure:
            if len(known := taken_by(self.compiler, tuple(backend))) == len(backend):
                raise
            return self._from_ir(bitcode, *more, backend=known)

    @cached_property
    def optimised_bitcode(self) -> bytes:
        """After the compiler's own pipeline."""
        return self._from_ir(self.bitcode, "-emit-llvm")[0]

    def emit(self, bitcode: bytes, backend: Sequence[str] = ()) -> ObjectFile:
        """The user's compiler writes the object, since LLVM's C API lacks most of its code generation options."""
        return read_object(*self._from_ir(bitcode, *_NO_PASSES, backend=backend))

    def assembly(self, bitcode: bytes, backend: Sequence[str] = ()) -> bytes:
        return self._from_ir(bitcode, *_NO_PASSES, "-S", backend=backend)[0]


def front_end_bitcode(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> bytes:
    # Bitcode forgets the order of each value's uses unless asked, and the order steers later passes.
    more = ("-w", "-emit-llvm", *_NO_PASSES, "-Xclang", "-emit-llvm-uselists")
    return run_compiler(compiler, (*without_side_effects(flags), *more), source, language, directory)[0]


def language_of(path: Path, flags: Sequence[str] = ()) -> str:
    named = [
        word[2:] or following for word, following in zip(flags, (*flags[1:], ""), strict=False) if word[:2] == "-x"
    ]
    language = named[-1] if named else "c++" if path.suffix == ".C" else LANGUAGES.get(path.suffix.lower())
    if language not in LANGUAGES.values():
        raise InputError(f"{path} is not C, C++, .ll or .bc (name its language with -- -x c or -- -x c++)")
    return str(language)


def _flags_for_ir(name: str, ir: bytes, flags: Sequence[str], pool: EnginePool) -> tuple[str, ...]:
    """Clang would compile any IR for its own default target, so the module's settings go ahead of the user's."""
    try:
        header = pool.read(ir)
    except CompileFailure as failure:
        cause = str(failure).removeprefix("input:").removeprefix(" error: ")
        raise InputError(f"{name} is not valid IR for LLVM {pool.info.llvm_version}: {cause}") from failure
    return (
        *([f"--target={header.triple}"] if header.triple else []),
        *([f"-mabi={header.abi}"] if header.abi else []),
        *(["-fPIC"] if header.shared_library else []),
        *flags,
    )


def load_unit(
    source: Path | bytes,
    flags: Sequence[str],
    compiler: Compiler,
    pool: EnginePool,
    language: str | None = None,
    directory: Path | None = None,
) -> Unit:
    """Compile a file, or content in a given language, to IR and its baseline: at -Oz, unless flags name a level."""
    name = str(source) if isinstance(source, Path) else "the input"
    if flag := next(filter(_NOT_AN_OBJECT.fullmatch, flags), None):
        raise InputError(f"the compiler flag {flag} does not go with writing a machine-code object")
    if isinstance(source, Path):
        path = (directory or Path()) / source
        language = language or language_of(source, flags)
        content = read_bytes(path, MAX_INPUT_BYTES)
    elif len(content := source) > MAX_INPUT_BYTES:
        raise LimitError(f"the input is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    assert language, "content without a file name needs a language"
    flags = tuple(flags) if level_of(flags) else (*flags, "-Oz")
    if language == "ir":
        source = content if content.startswith(BITCODE_MAGIC) else content.removeprefix(b"\xef\xbb\xbf")
        flags = _flags_for_ir(name, source, flags, pool)
    elif language == "c" and "++" in compiler.name and not any(flag.startswith("-x") for flag in flags):
        language = "c++"  # as clang++ itself treats a .c file
    try:
        baseline = pool.threads.submit(run_compiler, compiler, flags, source, language, directory)
        try:
            bitcode = front_end_bitcode(compiler, flags, source, language, directory)
        finally:
            compiled = baseline.result()
    except CompileFailure as failure:
        raise InputError(str(failure) if name in str(failure) else f"{name}: {failure}") from failure
    return Unit(name, compiler, tuple(flags), bitcode, read_object(*compiled), directory)
