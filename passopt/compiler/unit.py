"""A translation unit: its IR, its baseline, and the user's compiler to write objects from IR."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from passopt.compiler.command import arguments_in, language_for, last_of
from passopt.compiler.expansion import Expansion
from passopt.compiler.flags import flag_against_object, level_of, without_side_effects
from passopt.compiler.invocation import ask_compiler, expand, run_compiler, run_compiler_logged, run_program
from passopt.compiler.remarks import inlinings_in, remark_flags
from passopt.compiler.skipping import Skipper, Skips
from passopt.compiler.toolchain import Compiler, mllvm_flags, taken_by
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, LimitError
from passopt.objects.object_file import ObjectFile, read_object
from passopt.storage import read_bytes

MAX_INPUT_BYTES = 256 << 20
MAX_FUNCTIONS = 200_000
_LEAST_FUNCTION_BYTES = 16  # of bitcode

NO_PASSES = ("-Xclang", "-disable-llvm-passes")
_SHOW_PIPELINE = ("-mllvm", "-print-pipeline-passes")


@dataclass(frozen=True)
class Unit:
    """One compilation to optimise. Its methods run the compiler, and raise CompileFailure if that fails."""

    name: str
    compiler: Compiler
    flags: tuple[str, ...]
    bitcode: bytes  # as the front end made it, before any pass
    baseline: ObjectFile
    directory: Path | None = None  # where the compiler runs
    source_expansion: Expansion | None = None  # of the command that made the baseline, if that is at hand
    fixed: frozenset[str] = frozenset()  # functions that are as good as excluded, though what they call is not
    pinned: frozenset[str] = frozenset()  # symbols that assembly may use, unseen by any pass, so they stay as they are
    linkable: frozenset[str] = frozenset()  # symbols that its program has in any case, so that it may come to need them
    never_returning: frozenset[str] = frozenset()  # functions, beside those of the C library that the checks know

    from_linker: ClassVar[bool] = False  # the baseline is the linker's work, not the compiler's

    @cached_property
    def expansion(self) -> Expansion:
        """The unit's command as the compiler's driver expands it."""
        return self.source_expansion or expand(self.compiler, self.flags, b"", "ir", self.directory)

    @property
    def minds_speed(self) -> bool:
        """Whether the user asked for size that keeps speed, which is what -Os means."""
        return level_of(self.flags) == "-Os"

    @property
    def quiet_flags(self) -> tuple[str, ...]:
        """The flags for a run of the compiler that writes no side file and no warning."""
        return (*without_side_effects(self.flags), *self.expansion.muting_flags, "-w")

    def _from_ir(self, bitcode: bytes, *more: str, backend: Sequence[str] = ()) -> tuple[bytes, dict[str, int], bytes]:
        flags = (*mllvm_flags(backend), *self.quiet_flags, *more)  # the user's come last, and win
        try:
            return run_compiler_logged(self.compiler, flags, bitcode, "ir", self.directory)
        except CompileFailure:
            if len(known := taken_by(self.compiler, tuple(backend))) == len(backend):
                raise
            return self._from_ir(bitcode, *more, backend=known)

    def with_back_end_flags(self, flags: Sequence[str]) -> Self:
        """Return the unit with more flags for its code generator, each behind `-Xclang`."""
        return replace(self, flags=(*self.flags, *flags))

    def pipeline(self) -> str:
        """Return the IR passes that the compiler runs under the unit's flags."""
        flags = (*self.quiet_flags, "-emit-llvm", *_SHOW_PIPELINE)
        return os.fsdecode(ask_compiler(self.compiler, flags, b"", "ir", self.directory).stdout)

    def stock_pipeline(self) -> str:
        """Return the IR passes of the unit's target and level alone, which no config file or wrapper can add to."""
        expansion = self.expansion
        program = expansion.front_ends[0][0] if expansion.wrapped else self.compiler.command[0]
        settings = ("-triple", expansion.values("-triple")[-1], level_of(expansion.words) or "-O0")
        usual = ("-vectorize-loops", "-vectorize-slp", "-funroll-loops", "-emit-llvm-bc", "-o", "-", "-x", "ir")
        return os.fsdecode(run_program([program, "-cc1", *settings, *_SHOW_PIPELINE, *usual, os.devnull]).stdout)

    def inlinings(self) -> set[tuple[str, str]]:
        """Return each callee that the compiler's own pipeline inlines, with the function that it goes into."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            record = Path(scratch, "remarks.yaml")
            self._from_ir(self.bitcode, "-emit-llvm", *remark_flags(record))
            return inlinings_in(record.read_bytes())

    @cached_property
    def optimised_bitcode(self) -> bytes:
        """The unit's IR after the compiler's own pipeline."""
        return self._from_ir(self.bitcode, "-emit-llvm")[0]

    @cached_property
    def null_object(self) -> ObjectFile:
        """The object of the null plan: the compiler's own optimised IR, written as every candidate is."""
        return self.emit(self.optimised_bitcode)

    @cached_property
    def _skipper(self) -> Skipper:
        return Skipper()

    def generate(self, bitcode: bytes, backend: Sequence[str], more: Sequence[str] = ()) -> tuple[ObjectFile, bytes]:
        """Run the code generator once, and return the object and the log. Unknown options of `backend` are left out."""
        content, frames, log = self._from_ir(bitcode, *NO_PASSES, *mllvm_flags(more), backend=backend)
        return read_object(content, frames), log

    def emit(self, bitcode: bytes, backend: Sequence[str] = (), skips: Skips | None = None) -> ObjectFile:
        """Return the object that the compiler writes from `bitcode`. LLVM's C API lacks most of its options."""
        return self._skipper.run(skips or {}, lambda more: self.generate(bitcode, backend, more))

    def emit_with_options(
        self, bitcode: bytes, backend: Sequence[str], skips: Skips
    ) -> tuple[ObjectFile, tuple[str, ...]]:
        """Return what `emit` does, and the options of the code generator that give that object in one run."""
        skipper = Skipper()
        built = skipper.run(skips, lambda more: self.generate(bitcode, backend, more))
        return built, (*taken_by(self.compiler, tuple(backend)), *skipper.options(skips))

    def cost(self, built: ObjectFile) -> int | str:
        """Return the bytes that the user pays for `built`, or the reason why it cannot be used."""
        return built.size

    def assembly(self, bitcode: bytes, backend: Sequence[str] = (), skips: Skips | None = None) -> bytes:
        """Return the assembly of the object that `emit` gives."""

        def generate(more: Sequence[str]) -> tuple[bytes, bytes]:
            text, _, log = self._from_ir(bitcode, *NO_PASSES, "-S", *mllvm_flags(more), backend=backend)
            return text, log

        return self._skipper.run(skips or {}, generate)


def front_end_bitcode(
    compiler: Compiler,
    flags: Sequence[str],
    source: Path | bytes,
    language: str,
    directory: Path | None = None,
    expansion: Expansion | None = None,
) -> bytes:
    """Return the IR before any pass. `expansion` is that of the same compilation, if the caller has it."""
    muting = (expansion or expand(compiler, flags, source, language, directory)).muting_flags
    # Bitcode forgets the order of each value's uses unless asked, and the order steers later passes.
    more = ("-w", "-emit-llvm", *NO_PASSES, "-Xclang", "-emit-llvm-uselists")
    return run_compiler(compiler, (*without_side_effects(flags), *muting, *more), source, language, directory)[0]


def language_of(path: Path, flags: Sequence[str] = (), program: str = "") -> str:
    """Return the language that `flags` or the suffix give `path`. Raises InputError unless passopt can read it."""
    named = last_of(arguments_in(flags), "-x").value or "none"
    if language := language_for(path.name, named, program) or language_for(path.name.lower(), named, program):
        return language
    raise InputError(f"{path} is not C, C++, .ll or .bc (name its language with -- -x c or -- -x c++)")


def _flags_for_ir(name: str, ir: bytes, flags: Sequence[str], pool: EnginePool) -> tuple[str, ...]:
    """Return `flags` after those for the module's settings, without which clang would use its own default target."""
    try:
        header = pool.read(ir)
    except CompileFailure as failure:
        cause = str(failure).removeprefix("input:").removeprefix(" error: ")
        raise InputError(f"{name} is not valid IR for LLVM {pool.info.llvm_version}: {cause}") from failure
    return (
        *([f"--target={header.triple}"] if header.triple else []),
        *([f"-mabi={header.abi}"] if header.abi else []),
        *([f"-mcmodel={header.code_model}"] if header.code_model else []),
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
    side_files: bool = False,
) -> Unit:
    """Compile a file, or content in a given language, to IR and its baseline: at -Oz, unless flags name a level.

    The files that the flags ask for beside the object, such as dependency files, are written only with `side_files`.
    """
    name = str(source) if isinstance(source, Path) else "the input"
    if flag := flag_against_object(flags):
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
    elif language == "c" and "++" in compiler.name and not last_of(arguments_in(flags), "-x").name:
        language = "c++"  # as clang++ itself treats a .c file
    try:
        expansion = expand(compiler, flags, source, language, directory)
        bitcode = front_end_bitcode(compiler, flags, source, language, directory, expansion)
        if len(bitcode) > _LEAST_FUNCTION_BYTES * MAX_FUNCTIONS and len(pool.survey(bitcode)) > MAX_FUNCTIONS:
            raise LimitError(f"{name} has more functions than the limit of {MAX_FUNCTIONS}")
        own = flags if side_files else (*without_side_effects(flags), *expansion.muting_flags)
        compiled = pool.threads.submit(run_compiler, compiler, own, source, language, directory).result()
    except CompileFailure as failure:
        raise InputError(str(failure) if name in str(failure) else f"{name}: {failure}") from failure
    return Unit(name, compiler, tuple(flags), bitcode, read_object(*compiled), directory, expansion)
