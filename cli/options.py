"""The options that several commands share, each defined once, and argparse types for numbers within limits."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from passopt.compiler.toolchain import ENGINES
from passopt.driver.policies import SHIPPED

Number = TypeVar("Number", int, float)


def _within(kind: Callable[[str], Number], least: Number, most: Number) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not least <= kind(text) <= most:
            raise ArgumentTypeError(f"{text} is not from {least} to {most}")
        return kind(text)

    return number


def counted(least: int, most: int) -> Callable[[str], int]:
    return _within(int, least, most)


def measured(least: float, most: float) -> Callable[[str], float]:
    return _within(float, least, most)


def trained_policy(text: str) -> Path | None:
    """Return the folder that a flag names, or None for `shipped`."""
    return None if text == SHIPPED else Path(text)


EPISODE_OPTIONS = ("--corpus", "--target", "--workloads", "--profiler", "--noise")  # of `serve` and `train`
_CORPUS_HELP = "source or IR, a folder, a compile_commands.json or a built corpus (default: the built-in one, musl)"
_WORKLOADS_HELP = "for speed: the programs to run (default: the built-in ones)"
_OPTIONS: dict[str, dict[str, Any]] = {
    "--target": dict(metavar="TRIPLE", help="the machine to compile for"),
    "--corpus": dict(type=Path, action="append", default=[], metavar="PATH", help=_CORPUS_HELP),
    "--workloads": dict(type=Path, action="append", default=[], metavar="FILE", help=_WORKLOADS_HELP),
    "--profiler": dict(metavar="NAME", help="for speed: the profiler that measures each function"),
    "--noise": dict(type=Path, metavar="FILE", help="for speed: a table from `passopt noise`"),
    "--seed": dict(type=counted(0, 2**64 - 1), default=0, metavar="N", help="the search's random seed (default: 0)"),
    "--engine": dict(choices=ENGINES, default="auto", help="the LLVM library that runs the passes (default: auto)"),
    "--cc": dict(metavar="PATH", help="the clang to use, and so the LLVM"),
    "--jobs": dict(type=counted(1, 1024), metavar="N", help="how many compile at once (default: one for each core)"),
    "--json": dict(action="store_true", help="print one JSON document"),
}


def add_options(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **_OPTIONS[name])
