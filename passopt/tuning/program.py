"""One build of a workload: an object for each source, linked by the user's compiler."""

import bisect
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from passopt.compiler.command import arguments_in, last_of
from passopt.compiler.flags import flag_against_object, level_of, reason_to_decline, without_side_effects
from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import MAX_INPUT_BYTES, language_of
from passopt.engines.names import PROMOTED
from passopt.errors import CompileFailure, InputError
from passopt.objects.contents import Symbol
from passopt.objects.object_file import ObjectFile, read_contents, read_object
from passopt.storage import read_bytes
from passopt.tuning.workload import Workload

STRIPPING = ("-s", "-Wl,-s", "-Wl,--strip-all")  # profilers need the symbols

LTO_FLAGS = ("-flto", "-flto=")
_IMAGE_SHIFT = 48  # as in sampler.c
_WAITING = re.compile(
    r"fork|(pthread|thrd)_create|_ZNSt6thread.*|__kmpc_fork_call|"
    r"(u|nano|clock_nano|thrd_)?sleep|p?(poll|select)|epoll_p?wait"
)


class FunctionId(NamedTuple):
    """Names one function of a workload."""

    source: int  # an index into the workload's sources, which keeps static functions of one name apart
    name: str


ELSEWHERE = FunctionId(-1, "(outside the program)")

# A call out of the program, such as to memcpy, is charged to its caller, so moving work there earns nothing.
# What has no caller in the program stands under ELSEWHERE: the costs add up to the whole run's.
Profile = Mapping[FunctionId, float]


@dataclass(frozen=True, eq=False)
class Part:
    """The object of one source file."""

    object: ObjectFile
    assembly: Callable[[], bytes]  # of the same code, made when asked for


@dataclass(frozen=True)
class LinkedProgram:
    """An executable, and the objects that it was linked from."""

    workload: Workload
    compiler: Compiler
    parts: tuple[Part, ...]  # one for each source
    executable: Path
    # The executable and then its own shared libraries, each with the parts that it holds. None: it alone holds all.
    images: Mapping[Path, Sequence[int]] | None = None

    @property
    def libraries(self) -> list[Path]:
        return list(self.images or ())[1:]

    @cached_property
    def _functions(self) -> list[tuple[int, int, FunctionId]]:
        """Each function's start, end and id, by address."""
        images = self.images or {self.executable: range(len(self.parts))}
        return sorted(
            (start := (number << _IMAGE_SHIFT) + symbol.value, start + symbol.size, FunctionId(index, symbol.name))
            for number, (image, held) in enumerate(images.items())
            for symbol, index in self._definitions(image, held)
        )

    def _definitions(self, image: Path, held: Sequence[int]) -> Iterator[tuple[Symbol, int]]:
        """Yield each function of an image with its part. The linker keeps the objects' order, and the first copy."""
        definers = defaultdict(list)
        for index in held:
            for name in (built := self.parts[index].object).functions:
                definers[name, built.defined[name].binding == "local"].append(index)
        for (name, _), sources in definers.items():  # a weak function gives way
            sources.sort(key=lambda index: self.parts[index].object.defined[name].binding == "weak")
        for symbol in dict.fromkeys(read_contents(image.read_bytes()).symbols):  # two tables may have one
            name = symbol.name.partition(PROMOTED)[0]
            local = definers[name, True] if symbol.binding == "local" else []
            # Where ThinLTO's modules are merged, a function that one called in another has become static.
            if symbol.size and (sources := local or definers[name, False] or definers[name, True]):
                # An archive's members come in the order in which they are needed, if at all.
                alike = (at for at in sources if self.parts[at].object.functions[name] == symbol.size)
                sources.remove(index := next(alike, sources[0]))
                yield symbol, index

    @cached_property
    def waits(self) -> bool:
        """Whether the program has threads or children, or sleeps."""
        return any(_WAITING.fullmatch(name) for part in self.parts for name in part.object.undefined)

    def function_at(self, address: int) -> FunctionId:
        """Return the function at an address as it is before loading. Its top bits number the image."""
        index = bisect.bisect(self._functions, address, key=lambda function: function[0]) - 1
        return self._functions[index][2] if index >= 0 and address < self._functions[index][1] else ELSEWHERE


def compile_flags(workload: Workload) -> tuple[str, ...]:
    return workload.flags if level_of(workload.flags) else (*workload.flags, "-O3")


def has_lto(workload: Workload) -> bool:
    return last_of(arguments_in(workload.flags), *LTO_FLAGS, "-fno-lto").name in LTO_FLAGS


def check_workload(workload: Workload) -> None:
    """Refuse what passopt cannot build a faster program from, before any time is spent."""
    flags = compile_flags(workload)
    if (level := level_of(flags)) not in ("-O2", "-O3"):
        raise InputError(f"{level} does not ask for speed: give -O2 or -O3, or no level")
    if reason := reason_to_decline(flags, for_speed=True):
        raise InputError(reason)
    every = flags + workload.link_flags
    if flag := flag_against_object(every) or last_of(arguments_in(every), "-shared").name:
        raise InputError(f"the flag {flag} does not go with building a program from each file's own object")
    for source in workload.sources:
        read_bytes((workload.folder or Path()) / source, MAX_INPUT_BYTES)
        language_of(source, flags)


def plain_part(workload: Workload, compiler: Compiler, source: Path, more: Sequence[str] = ()) -> Part:
    """Compile one source with the compiler alone, and with `more` flags."""
    flags = (*without_side_effects(compile_flags(workload)), *more)
    where = (source, language_of(source, workload.flags), workload.folder)
    return Part(
        read_object(*run_compiler(compiler, flags, *where)), lambda: run_compiler(compiler, (*flags, "-S"), *where)[0]
    )


@contextmanager
def link(workload: Workload, compiler: Compiler, objects: Sequence[bytes], more: Sequence[str] = ()) -> Iterator[Path]:
    """Link `objects` with the workload's flags and `more`. The executable lasts as long as the block."""
    is_cxx = any("++" in language_of(source, workload.flags) for source in workload.sources)
    flags = without_side_effects((*compile_flags(workload), *workload.link_flags))
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        inputs, output = [Path(scratch, f"{index}.o") for index in range(len(objects))], Path(scratch, "program")
        for path, content in zip(inputs, objects, strict=True):
            path.write_bytes(content)
        command = (
            *(*compiler.command, *(["--driver-mode=g++"] if is_cxx else []), *map(str, inputs)),
            *(*(flag for flag in flags if flag not in STRIPPING), *more, "-lm", "-w", "-o", str(output)),
        )
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd=workload.folder)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").replace(f"{scratch}/", "").splitlines() or ["no reason"]
            cause = next((line for line in lines if "in function" not in line), lines[0])
            raise CompileFailure("error", f"cannot link {workload.name}: {cause[:500]}")
        yield output


@contextmanager
def linked(
    workload: Workload, compiler: Compiler, parts: Sequence[Part], more: Sequence[str] = ()
) -> Iterator[LinkedProgram]:
    """Link `parts` into a program that lasts as long as the block."""
    with link(workload, compiler, [part.object.content for part in parts], more) as executable:
        yield LinkedProgram(workload, compiler, tuple(parts), executable)


def plain_program(
    workload: Workload, compiler: Compiler, more: Sequence[str] = ()
) -> AbstractContextManager[LinkedProgram]:
    """Build the program with the compiler alone. With no `more` flags, that is the baseline."""
    return linked(workload, compiler, [plain_part(workload, compiler, path, more) for path in workload.sources], more)
