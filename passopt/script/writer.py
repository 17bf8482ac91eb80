"""Writing the script for an outcome, and proving it by a run."""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from passopt.compiler.invocation import run_compiler, run_program
from passopt.compiler.toolchain import Compiler, mllvm_flags
from passopt.compiler.unit import NO_PASSES
from passopt.engines.interface import BITCODE_MAGIC
from passopt.errors import InputError, PassoptError, ToolchainError
from passopt.objects.object_file import ObjectFile, read_object
from passopt.plans.admission import same_code
from passopt.plans.builder import Builder
from passopt.plans.plan import Plan
from passopt.script.steps import Steps, command, steps_of
from passopt.storage import read_bytes

_HERE = Path(__file__).parent
_LISTING = ("--sections", "--section-data", "--section-symbols", "--section-relocations", "--expand-relocs")
_LONG_AGO = ("-Xclang", "-source-date-epoch", "-Xclang", "90061")  # a day, an hour, a minute and a second after 0
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_HEADING = """#!/bin/sh
# usage: sh THIS_FILE {usage}
# Builds the object that passopt found, of {size:,} bytes against the compiler's own {baseline:,}.
# It needs clang, opt and llvm-readobj of LLVM {llvm}, awk and sha256sum. PASSOPT_CLANG may name the clang.
# The passes are at the end of this file.
"""


def llvm_tool(compiler: Compiler, name: str) -> str:
    """Return the path of the tool that goes with `compiler`, as a script finds it. Raises ToolchainError."""
    path = shutil.which(os.fsdecode(run_program([*compiler.command, f"-print-prog-name={name}"]).stdout).strip())
    if not (path and f"LLVM version {compiler.version}".encode() in run_program([path, "--version"]).stdout):
        raise ToolchainError(f"a script needs the {name} of LLVM {compiler.version}: apt install llvm-{compiler.major}")
    return path


def check_tools(compiler: Compiler, engine: str, tools: Sequence[str] = ("opt", "llvm-readobj")) -> None:
    """Raise ToolchainError unless a script can repeat what `engine` does, and `compiler` has these `tools`."""
    if engine != "libllvm":
        raise ToolchainError("LLVM's own tools cannot repeat the llvmlite engine: a script needs clang and its libLLVM")
    for name in tools:
        llvm_tool(compiler, name)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class ScriptWriter:
    """Says how stock tools build `promised`, which is the object of `plan` for the builder's unit."""

    def __init__(self, builder: Builder, plan: Plan, promised: ObjectFile) -> None:
        self._builder, self._unit, self._plan, self._promised = builder, builder.unit, plan, promised

    @cached_property
    def _steps(self) -> Steps | None:
        if not self._plan.stage:
            return None
        if not same_code((steps := steps_of(self._builder, self._plan)).built, self._promised):
            raise PassoptError(f"the plan for {self._unit.name} gave other code when it was built again")
        return steps

    @cached_property
    def _target(self) -> tuple[str, ...]:
        """The unit's target as a flag, unless it has one. Another machine's clang may have another default."""
        named = any(flag.startswith("--target=") for flag in self._unit.flags)
        return () if named else tuple(f"--target={each}" for each in self._unit.expansion.values("-triple")[-1:])

    def bitcode(self) -> tuple[bytes, tuple[str, ...]]:
        """Return IR, and the flags with which `clang -c` makes the object from it."""
        flags = (*self._target, *self._unit.flags, "-Qunused-arguments")
        if not (steps := self._steps):
            return self._unit.bitcode, flags
        return steps.bitcode, (*mllvm_flags(steps.options), *flags, *steps.flags, *NO_PASSES)

    def for_content(self, content: bytes, language: str) -> str:
        """Return a script whose second argument is a file with this `content`. It names no path of this machine."""
        settings = {"input": "", "folder": "", "compiler": f"clang-{self._unit.compiler.major}"}
        reading = [f'expect "$input" {_digest(content)}', *_copying(content, language), 'cd "$scratch"']
        source = f"-x {language} {_copy_name(content, language)}"
        return self._script("OUT.o INPUT", settings, self._target, reading, source)

    def for_file(self, source: Path, language: str, script: Path) -> bytes:
        """Return a script, to be saved as `script`, that has been run once. Its paths are those that the user gave."""
        unit, program = self._unit, self._unit.compiler.command[0]
        here = unit.directory or Path()
        settings = {
            "input": f"./{source}" if str(source).startswith(("-", "@")) else str(source),
            "folder": os.path.relpath(here.resolve(), script.parent.resolve()),
            "compiler": name if shutil.which(name := os.path.basename(program)) == program else program,
        }
        named, content = f'-x {language} "$input"', read_bytes(here / source)
        reading = [f'expect "$input" {_digest(content)}']
        if language in ("c", "c++"):
            reading = list(self._preprocessing(source, language))
        elif language == "ir":
            reading, named = (
                [*reading, *_copying(content, language)],
                f'-x ir "$scratch/{_copy_name(content, language)}"',
            )
        text = os.fsencode(self._script("OUT.o [INPUT]", settings, (), reading, named))
        self._prove(text)
        return text

    def _preprocessing(self, source: Path, language: str) -> Iterator[str]:
        """Yield the commands that check a source with its headers. Raises InputError if the clock changes it."""
        unit, flags = self._unit, (*self._unit.quiet_flags, "-E", "-P")
        expanded, long_ago = (
            run_compiler(unit.compiler, (*flags, *more), source, language, unit.directory)[0]
            for more in ((), _LONG_AGO)
        )
        if expanded != long_ago:
            if not (epoch := os.environ.get("SOURCE_DATE_EPOCH")):
                raise InputError(f"{source} holds the date or the time, so a script needs SOURCE_DATE_EPOCH to be set")
            yield command("export", f"SOURCE_DATE_EPOCH={epoch}")
        yield f'compile -E -P -x {language} "$input" -o "$scratch/expanded"'
        yield f'expect "$scratch/expanded" {_digest(expanded)}'

    def _prove(self, text: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            (script := Path(scratch, "script.sh")).write_bytes(text)
            settings = (f"PASSOPT_CLANG={self._unit.compiler.command[0]}", f"TMPDIR={scratch}")
            done = run_program(["env", *settings, "sh", str(script), f"{scratch}/out.o"], self._unit.directory)
            if done.returncode or not same_code(read_object(Path(scratch, "out.o").read_bytes()), self._promised):
                cause = done.stderr.decode(errors="replace").strip().partition("\n")[0][:300] or "its code differs"
                raise PassoptError(f"LLVM's own tools did not repeat the object of {self._unit.name}: {cause}")

    def _object_digest(self) -> str:
        """Return what the script's `finish` makes of the object."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            (file := Path(scratch, "out")).write_bytes((self._steps.built if self._steps else self._promised).content)
            file.write_bytes(run_program([llvm_tool(self._unit.compiler, "llvm-readobj"), *_LISTING, str(file)]).stdout)
            kept = run_program(["env", "LC_ALL=C", "awk", "-f", str(_HERE / "loaded_sections.awk"), str(file)])
        if not kept.stdout:
            raise ToolchainError("a script needs awk and llvm-readobj, and one of them failed")
        return _digest(kept.stdout)

    def _building(self, source: str) -> Iterator[str]:
        if not (steps := self._steps):
            yield "# Nothing was better than the compiler's own object."
            yield f'compile {source} -o "$scratch/out.o"'
            return
        module, no_passes = '"$scratch/module.bc"', shlex.join(NO_PASSES)
        yield f"compile -emit-llvm {no_passes} -Xclang -emit-llvm-uselists {source} -o {module}"
        if steps.stock_first:
            yield f'mv {module} "$scratch/plain.bc"'
            yield f'{command("compile", *steps.flags, "-emit-llvm")} -x ir "$scratch/plain.bc" -o {module}'
        yield from ("load", *steps.commands, "save -preserve-bc-uselistorder")
        yield command("code_generator", *steps.options)
        yield f'{command("compile", *steps.flags, *NO_PASSES)} -x ir {module} -o "$scratch/out.o"'

    def _script(
        self, usage: str, settings: dict[str, str], target: Sequence[str], reading: Sequence[str], source: str
    ) -> str:
        unit, compiler = self._unit, self._unit.compiler
        programs = {path.stem: f"\n{path.read_text()}" for path in sorted(_HERE.glob("*.awk"))}
        values = {"llvm": compiler.version, "usage": usage, **settings, **programs}
        flags = (*compiler.command[1:], *target, *unit.quiet_flags, *compiler.last_flags, "-Qunused-arguments", "-c")
        return "\n".join(
            (
                _HEADING.format(
                    usage=usage, size=self._promised.size, baseline=unit.baseline.size, llvm=compiler.version
                ),
                *(f"{name}={shlex.quote(value)}" for name, value in values.items()),
                f"\n{(_HERE / 'functions.sh').read_text()}",
                f'compile() {{\n    "$clang" @"$scratch/options" {command(*flags)} "$@"\n}}\n',
                'begin "$@"',
                *reading,
                *self._building(source),
                f"finish {self._object_digest()}\n",
            )
        )


def _copy_name(content: bytes, language: str) -> str:
    """Return the name under which passopt's own compiler saw some content. The object may hold it."""
    return "input" if language != "ir" else "in.bc" if content.startswith(BITCODE_MAGIC) else "in.ll"


def _copying(content: bytes, language: str) -> Iterator[str]:
    skipped = len(_BYTE_ORDER_MARK) if language == "ir" and content.startswith(_BYTE_ORDER_MARK) else 0
    yield f'tail -c +{skipped + 1} <"$input" >"$scratch/{_copy_name(content, language)}"'
