"""passopt corpus: build, split and describe a corpus."""

import argparse
from pathlib import Path

import msgspec

from cli.options import add_options
from cli.output import print_json
from passopt.compiler.toolchain import find_toolchain
from passopt.corpus.sources import (
    build_corpus,
    build_user_corpus,
    built_folder,
    standard_sources,
    target_name,
    user_sources,
    warn_of_failures,
)
from passopt.corpus.store import Corpus, summarise, summary_table
from passopt.engines.pool import EnginePool
from passopt.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Compiler flags for the PATHs go after --."
    add, job = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add(
        "paths",
        type=Path,
        nargs="*",
        metavar="PATH",
        help="sources or compile_commands.json (default: the standard corpus)",
    )
    job.add_argument("-o", "--output", type=Path, metavar="DIR", help="build the corpus here")
    job.add_argument("--describe", type=Path, metavar="DIR", help="count the functions of a built corpus")
    add_options(parser, "--target", "--engine", "--cc", "--jobs", "--json")


def _build(arguments: argparse.Namespace) -> tuple[Corpus, dict[str, str]]:
    if built := next(filter(built_folder, arguments.paths), None):
        raise InputError(f"{built} is a built corpus already: --corpus takes several")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    with EnginePool(toolchain.library, arguments.jobs) as pool:
        if arguments.paths:
            sources = user_sources(arguments.paths, arguments.target, arguments.flags)
            return build_user_corpus(sources, arguments.output, toolchain.compiler, pool)
        standard = [s for s in standard_sources() if not arguments.target or s.target == target_name(arguments.target)]
        if not standard:
            raise InputError(f"the standard corpus has no code for {arguments.target}")
        corpus, failures = build_corpus(standard, arguments.output, toolchain.compiler, pool)
    warn_of_failures(failures)
    return corpus, failures


def run(arguments: argparse.Namespace) -> int:
    if arguments.describe and (arguments.paths or arguments.target):
        arguments.usage_error("--describe takes no PATH and no --target")
    if arguments.flags and not arguments.paths:
        arguments.usage_error("compiler flags need a PATH")
    corpus, failures = (Corpus.open(arguments.describe), {}) if arguments.describe else _build(arguments)
    summary = summarise(corpus)
    if arguments.json:
        print_json(msgspec.to_builtins(summary) | {"left_out": failures})
    else:
        print(summary_table(summary))
    return 0
