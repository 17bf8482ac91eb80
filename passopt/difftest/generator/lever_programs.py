"""Choosing a lever program's parts and flags, and writing it out."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.corpus.targets import target_flags
from passopt.difftest.generator import duplicates, resources
from passopt.difftest.generator.writer import ProgramWriter
from passopt.difftest.programs import SOURCES

KINDS: dict[str, Callable[[ProgramWriter], None]] = {
    **{f"twins, {name}": partial(duplicates.near_duplicates, make) for name, make in duplicates.ASSUMPTIONS.items()},
    "self-reference": duplicates.self_reference,
    "overridden twins": duplicates.overridden_duplicates,
    "shared code": duplicates.shared_code,
    "C++": duplicates.classes,
    "recursion": resources.recursion,
    "tail calls": resources.tail_calls,
    "call chain": resources.call_chain,
    "tables": resources.tables,
    "selects": resources.selects,
    "wipes": resources.wipes,
}
_WEIGHTS = [1 if kind.startswith("twins") else 2 for kind in KINDS]

_CXX_FLAGS = ("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics")
_LINK_FLAGS = ("--gc-sections", "-znorelro")  # RELRO is padded to a page, which would count as RAM
_DRIVER_MEMORY = "_Alignas(16) word words[16]; _Alignas(16) other_word others[16]; float real; _Bool truth = 1;"


@dataclass(frozen=True)
class LeverProgram:
    """Files for passopt to work on, and a driver, which calls them and which passopt never sees."""

    target: str
    kinds: tuple[str, ...]
    sources: tuple[Path, ...]
    driver: Path
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()  # for lld
    has_secrets: bool = False  # then the driver, given an argument, tries several secrets and does nothing else


def _ordinary_code(writer: ProgramWriter) -> None:
    """Add a function with a gain of its own, so that a file changes even where its other parts leave none."""
    name, pick = writer.name("plain"), writer.rng.randint
    writer.declarations.append(f"extern u32 {name}_cells[16];")
    writer.driver.append(f"u32 {name}_cells[16] = {{{', '.join(f'{writer.number()}u' for _ in range(16))}}};")
    here, near, far = (f"{name}_cells[i + {offset}]" for offset in (0, pick(1, 2), pick(2, 4)))
    choice = f"if ({here} > {writer.term('ab')}) note({near} * {writer.number()}u); else {far} += {writer.term('ab')};"
    more = writer.control_flow() * writer.chance(0.3)
    writer.export(name, f"for (int i = 0; i < {pick(7, 12)}; i++) {{ {choice} }} {more} return a + b;")
    if writer.chance(0.85):
        writer.call(name)


def _flags(writer: ProgramWriter) -> tuple[str, ...]:
    flags = [*target_flags(writer.target, cxx=False), f"-I{SOURCES}", "-w", "-ffp-contract=off", "-fno-stack-protector"]
    if writer.floats and writer.target == "riscv32":  # the runtime has no software floating point
        flags += ["-march=rv32imafc", "-mabi=ilp32"]
    elif writer.floats and writer.target == "thumb2":
        flags += ["-mfloat-abi=softfp", "-mfpu=fpv4-sp-d16"]
    elif writer.target == "thumb2" and writer.chance(0.7 if writer.secret_functions else 0.2):
        flags += ["--target=thumbv6m-none-eabi", "-mcpu=cortex-m0"]  # which has no conditional move
    flags += ["-ffunction-sections", "-fdata-sections"] * writer.chance(0.6)
    return (*flags, *(["-fPIC"] * writer.interposed), *(_CXX_FLAGS * writer.cxx))


def _driver(writer: ProgramWriter) -> list[str]:
    trials = " ".join(f"try_secrets({name});" for name in writer.secret_functions)
    return [
        _DRIVER_MEMORY,
        *writer.driver,
        "int main(int count, char **arguments) {",
        f"    if (count > 1) {{ {trials} return 0; }}",
        *(f'    begin_check(); {{ {code} }} end_check("{label}");' for label, code in writer.checks),
        "}",
    ]


def lever_program(seed: str, target: str, folder: Path, lto: bool = False, kind: str | None = None) -> LeverProgram:
    """Write the program for `seed` into `folder`. `kind` names its first part, which is otherwise drawn too."""
    writer = ProgramWriter(random.Random(seed), target, lto)
    kinds = writer.rng.choices(list(KINDS), _WEIGHTS, k=3 if lto else 1 + writer.chance(0.1))
    kinds[0] = kind or kinds[0]
    for writer.kind in kinds:
        KINDS[writer.kind](writer)
    if writer.chance(0.8):
        writer.kind = "ordinary code"
        _ordinary_code(writer)

    def write(name: str, lines: list[str], cxx: bool) -> Path:
        lines = [*writer.declarations, *lines]
        path = folder / f"{name}.{'cpp' if cxx else 'c'}"
        path.write_text("\n".join(['#include "harness.h"', *(['extern "C" {', *lines, "}"] if cxx else lines), ""]))
        return path

    return LeverProgram(
        target=target,
        kinds=tuple(kinds),
        sources=tuple(write(f"file{at}", lines, writer.cxx) for at, lines in enumerate(writer.files) if lines),
        driver=write("main", _driver(writer), cxx=False),
        flags=_flags(writer),
        # A first definition then takes every reference to its name, as it does from a shared library.
        link_flags=(*_LINK_FLAGS, *(["--allow-multiple-definition"] * writer.interposed)),
        has_secrets=bool(writer.secret_functions),
    )
