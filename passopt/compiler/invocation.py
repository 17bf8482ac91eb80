"""Running the user's compiler for passopt's own ends, in a scratch folder, and reading its reports."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from passopt.compiler.expansion import NO_DATABASE_ENTRY, Expansion, jobs_in
from passopt.compiler.flags import frame_report_flags, without_side_effects
from passopt.compiler.toolchain import Compiler
from passopt.engines.interface import BITCODE_MAGIC
from passopt.errors import CompileFailure
from passopt.supervision import run_supervised

_COMPILER_SECONDS = 1800

_FRAME = re.compile(r":([^:\n]*)\t(\d+)\t\w+$", re.MULTILINE)  # after the path, which may hold any character
_OUT_OF_ROOM = re.compile(rb"^LLVM ERROR: out of memory|std::bad_alloc'$|: File too large$", re.MULTILINE)


def read_frames(report: Path) -> dict[str, int]:
    """Return each function's bytes of stack from the compiler's report, or nothing if it wrote none."""
    text = report.read_bytes().decode(errors="replace") if report.exists() else ""
    return {name: int(size) for name, size in _FRAME.findall(text)}


def run_program(
    command: Sequence[str], directory: Path | None = None, may_fail: bool = False
) -> subprocess.CompletedProcess[bytes]:
    """Run a compiler with its output captured. Raises CompileFailure if it does not start, or does not end."""
    name = Path(command[0]).name
    try:
        return run_supervised(command, directory, _COMPILER_SECONDS, may_fail)
    except subprocess.TimeoutExpired as error:
        raise CompileFailure("timeout", f"{name} ran past {_COMPILER_SECONDS} s") from error
    except OSError as error:
        raise CompileFailure("error", f"cannot run {name}: {error}") from error


def _command(compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, scratch: str) -> list[str]:
    if isinstance(source, bytes):
        content, source = source, Path(scratch, "in")
        if language == "ir":  # zig cc refuses `-x ir`, but goes by the suffix as clang does
            source, language = source.with_suffix(".bc" if content.startswith(BITCODE_MAGIC) else ".ll"), "none"
        source.write_bytes(content)
    named = f"./{source}" if str(source).startswith(("-", "@")) else str(source)
    quiet = ("-Qunused-arguments", "-fno-color-diagnostics", "-fno-crash-diagnostics")
    job = ("-c", "-x", language, named, "-o", f"{scratch}/out.o")
    return [*compiler.command, *flags, *compiler.last_flags, *quiet, *job]


def run_compiler(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> tuple[bytes, dict[str, int]]:
    """Return what `compiler -c` writes, and its stack frames. Raises CompileFailure with the first error."""
    return run_compiler_logged(compiler, flags, source, language, directory)[:2]


def run_compiler_logged(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> tuple[bytes, dict[str, int], bytes]:
    """Return what `run_compiler` does, and the compiler's standard error."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        output, report = Path(scratch, "out.o"), Path(scratch, "out.su")
        # The report would put source locations into the IR, which slow every pass.
        if "-emit-llvm" not in flags and "-stack-usage-file" not in flags:
            flags = (*flags, *frame_report_flags(report))
        done = run_program(_command(compiler, flags, source, language, scratch), directory)
        if done.returncode or not output.exists():
            if done.returncode == -signal.SIGXFSZ or _OUT_OF_ROOM.search(done.stderr):
                raise CompileFailure("memory", f"{compiler.name} ran out of memory, or of room for its output")
            lines = done.stderr.decode(errors="replace").replace(f"{scratch}/", "").strip().splitlines()
            first = next(
                (line for line in lines if "error" in line and "BISECT" not in line), f"{compiler.name} wrote no object"
            )
            raise CompileFailure("error" if done.returncode in (0, 1) else "crash", first[:500])
        return output.read_bytes(), read_frames(report), done.stderr


def ask_compiler(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run `compiler -c` and return what it prints, whether or not it succeeds."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        return run_program(_command(compiler, flags, source, language, scratch), directory)


def expand(
    compiler: Compiler, flags: Sequence[str], source: Path | bytes, language: str, directory: Path | None = None
) -> Expansion:
    """Return what the driver makes of a compilation, less the side files that `flags` plainly name."""
    asking = (*without_side_effects(flags), *NO_DATABASE_ENTRY, "-###")
    named = source if isinstance(source, Path) else b""
    jobs = jobs_in(ask_compiler(compiler, asking, named, language, directory).stderr)
    program = os.path.realpath(shutil.which(compiler.command[0]) or compiler.command[0])
    return Expansion(jobs, wrapped=not jobs or os.path.realpath(jobs[0][0]) != program)
