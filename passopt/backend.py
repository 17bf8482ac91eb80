"""Passes of the code generator to leave out, and its thresholds, as options that clang's -mllvm takes.

Like the catalogue this is an allow-list. An option only turns an optimisation off, moves a cost threshold, or
lays code out in another way: none turns on a transformation that LLVM does not run by default.
"""

import os
from collections.abc import Iterable
from functools import cache

from passopt.errors import InputError
from passopt.supervision import run_supervised
from passopt.toolchain import Compiler

_PROBE_SECONDS = 60

_ANY_TARGET = (
    "-disable-lsr",  # the catalogue has this pass, so each function may still choose it
    "-disable-block-placement",
    "-disable-phi-elim-edge-splitting",
    "-machine-sink-split=false",
    "-disable-machine-sink",
    "-disable-machine-cse",
    "-disable-machine-licm",
    "-enable-shrink-wrap=false",
    "-min-jump-table-entries=8",
    "-optsize-jump-table-density=60",
    "-split-spill-mode=size",
    "-tail-merge-size=2",
)
_X86_ONLY = ("-disable-x86-lea-opt", "-x86-br-merging-base-cost=-1")

# For speed. The options of one tuple exclude each other, and tuples are in the order in which a search tries them.
_SPEED_CHOICES = (
    ("-x86-cmov-converter=false", "-x86-cmov-converter-force-all"),
    ("-tail-dup-placement-threshold=12", "-tail-dup-placement=false"),
    ("-enable-ext-tsp-block-placement", "-disable-block-placement", "-force-precise-rotation-cost"),
    ("-enable-misched=false",),
    ("-disable-lsr", "-lsr-insns-cost=false"),
    ("-x86-experimental-pref-innermost-loop-alignment=6", "-x86-experimental-pref-innermost-loop-alignment=5"),
    ("-disable-machine-licm",),
    ("-enable-tail-merge=false",),
    ("-align-all-nofallthru-blocks=5",),
    ("-min-jump-table-entries=64",),
    ("-tail-dup-size=10",),
    ("-disable-machine-sink",),
    ("-split-spill-mode=size",),
)
# A function then lies in the cache lines and the predictor alike, whatever the size of those before it.
ALIGNED_FUNCTIONS = "-align-all-functions=6"
_ALLOWED = frozenset({*_ANY_TARGET, *_X86_ONLY, ALIGNED_FUNCTIONS}).union(*_SPEED_CHOICES)

# Chosen by adding each option that shrank a sample of training files for the target.
_SHARED = ("-disable-machine-licm", "-tail-merge-size=2", "-optsize-jump-table-density=60")
_FEW_REGISTERS = (*_SHARED, "-disable-lsr", "-split-spill-mode=size")
_FIRST = {
    "EM_X86_64": (*_FEW_REGISTERS, *_X86_ONLY, "-disable-block-placement", "-min-jump-table-entries=8"),
    "EM_ARM": (*_FEW_REGISTERS, "-enable-shrink-wrap=false", "-disable-phi-elim-edge-splitting"),
    "EM_AARCH64": (*_SHARED, "-disable-block-placement"),
    "EM_RISCV": (*_SHARED, "-disable-lsr", "-machine-sink-split=false"),
}


def options_for(architecture: str) -> tuple[str, ...]:
    return _ANY_TARGET + (_X86_ONLY if architecture == "EM_X86_64" else ())


def speed_choices(architecture: str) -> list[tuple[str, ...]]:
    return [choice for choice in _SPEED_CHOICES if architecture == "EM_X86_64" or not choice[0].startswith("-x86")]


@cache
def taken_by(compiler: Compiler, options: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of `options` that `compiler` knows. It would stop at any other, where a library ignores it."""
    command = [*compiler.command, *flags(options), "-E", "-xc", os.devnull]
    if not options or run_supervised(command, None, _PROBE_SECONDS).returncode == 0:
        return options
    return tuple(option for option in options if len(options) > 1 and taken_by(compiler, (option,)))


def first_options(architecture: str) -> tuple[str, ...]:
    """Return the options that a search starts with: none for a target that they were not tested on."""
    return tuple(sorted(_FIRST.get(architecture, ())))


def toggled(options: Iterable[str], *changes: str) -> tuple[str, ...]:
    return tuple(sorted(set(options).symmetric_difference(changes)))


def check_options(options: Iterable[str]) -> None:
    for option in options:
        if option not in _ALLOWED:
            raise InputError(f"the back-end option {option[:80]!r} is not in the catalogue")


def flags(options: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for option in options for word in ("-mllvm", option))
