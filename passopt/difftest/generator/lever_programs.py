"""Choosing a lever program's parts and flags, and writing it out."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.corpus.targets import target_flags
from passopt.difftest.generator import memory, secrets, twins
from passopt.difftest.generator.drafts import Draft
from passopt.difftest.programs import SOURCES

KINDS: dict[str, Callable[[Draft], None]] = {
    **{f"twins, {name}": partial(twins.near_twins, promise) for name, promise in twins.PROMISES.items()},
    "self-reference": twins.self_reference,
    "overridden twins": twins.overridden_twins,
    "shared code": twins.shared_code,
    "C++": twins.classes,
    "recursion": memory.recursion,
    "tail calls": memory.tail_calls,
    "call chain": memory.call_chain,
    "tables": memory.tables,
    "selects": secrets.selects,
    "wipes": secrets.wipes,
}
_WEIGHTS = [1 if kind.startswith("twins") else 2 for kind in KINDS]

_CXX_FLAGS = ("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics")
_LINK_FLAGS = ("--gc-sections", "-znorelro")  # RELRO is padded to a page, which would count as RAM
_DRIVER_MEMORY = "_Alignas(16) word words[16]; _Alignas(16) other_word others[16]; float real; _Bool truth = 1;"


@dataclass(frozen=True)
class LeverProgram:
    """Files for passopt to work on, and a driver that calls them and that it never sees."""

    target: str
    kinds: tuple[str, ...]
    sources: tuple[Path, ...]
    driver: Path
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()  # for lld
    has_secrets: bool = False  # then the driver, given an argument, tries several secrets and does nothing else


def _ordinary_code(draft: Draft) -> None:
    """Add a function with a gain of its own, so that a file changes even where its other parts leave none."""
    name, pick = draft.name("plain"), draft.rng.randint
    draft.declarations.append(f"extern u32 {name}_cells[16];")
    draft.driver.append(f"u32 {name}_cells[16] = {{{', '.join(f'{draft.number()}u' for _ in range(16))}}};")
    here, near, far = (f"{name}_cells[i + {offset}]" for offset in (0, pick(1, 2), pick(2, 4)))
    choice = f"if ({here} > {draft.term('ab')}) note({near} * {draft.number()}u); else {far} += {draft.term('ab')};"
    more = draft.control_flow() * draft.chance(0.3)
    draft.export(name, f"for (int i = 0; i < {pick(7, 12)}; i++) {{ {choice} }} {more} return a + b;")
    if draft.chance(0.85):
        draft.call(name)


def _flags(draft: Draft) -> tuple[str, ...]:
    flags = [*target_flags(draft.target, cxx=False), f"-I{SOURCES}", "-w", "-ffp-contract=off", "-fno-stack-protector"]
    if draft.floats and draft.target == "riscv32":  # the runtime has no software floating point
        flags += ["-march=rv32imafc", "-mabi=ilp32"]
    elif draft.floats and draft.target == "thumb2":
        flags += ["-mfloat-abi=softfp", "-mfpu=fpv4-sp-d16"]
    elif draft.target == "thumb2" and draft.chance(0.7 if draft.secret_functions else 0.2):
        flags += ["--target=thumbv6m-none-eabi", "-mcpu=cortex-m0"]  # which has no conditional move
    flags += ["-ffunction-sections", "-fdata-sections"] * draft.chance(0.6)
    return (*flags, *(["-fPIC"] * draft.interposed), *(_CXX_FLAGS * draft.cxx))


def _driver(draft: Draft) -> list[str]:
    trials = " ".join(f"try_secrets({name});" for name in draft.secret_functions)
    return [
        _DRIVER_MEMORY,
        *draft.driver,
        "int main(int count, char **arguments) {",
        f"    if (count > 1) {{ {trials} return 0; }}",
        *(f'    begin_probe(); {{ {code} }} end_probe("{label}");' for label, code in draft.probes),
        "}",
    ]


def lever_program(seed: str, target: str, folder: Path, lto: bool = False, kind: str | None = None) -> LeverProgram:
    """Write the program for `seed` into `folder`. `kind` names its first part, which is otherwise drawn too."""
    draft = Draft(random.Random(seed), target, lto)
    kinds = draft.rng.choices(list(KINDS), _WEIGHTS, k=3 if lto else 1 + draft.chance(0.1))
    kinds[0] = kind or kinds[0]
    for draft.kind in kinds:
        KINDS[draft.kind](draft)
    if draft.chance(0.8):
        draft.kind = "ordinary code"
        _ordinary_code(draft)

    def write(name: str, lines: list[str], cxx: bool) -> Path:
        lines = [*draft.declarations, *lines]
        path = folder / f"{name}.{'cpp' if cxx else 'c'}"
        path.write_text("\n".join(['#include "probes.h"', *(['extern "C" {', *lines, "}"] if cxx else lines), ""]))
        return path

    return LeverProgram(
        target=target,
        kinds=tuple(kinds),
        sources=tuple(write(f"file{at}", lines, draft.cxx) for at, lines in enumerate(draft.files) if lines),
        driver=write("main", _driver(draft), cxx=False),
        flags=_flags(draft),
        # A first definition then takes every reference to its name, as it does from a shared library.
        link_flags=(*_LINK_FLAGS, *(["--allow-multiple-definition"] * draft.interposed)),
        has_secrets=bool(draft.secret_functions),
    )
