"""`passopt cargo`: its help. Any other call skips this file, and goes from cli/main.py straight to the launcher."""

from argparse import ArgumentParser, Namespace

from passopt.launcher.cargo.command import run_cargo


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("subcommand", metavar="COMMAND", help="build, run, test, install or any other of cargo's")
    parser.add_argument("words", metavar="ARGS", nargs="...", help="cargo's own arguments")
    parser.epilog = (
        'Use it as passopt cargo build --release. It acts on programs and cdylibs whose profile has opt-level = "s" '
        'or "z". It reads passopt.toml and the same variables as passopt cc.'
    )


def run(arguments: Namespace) -> int:
    return run_cargo([arguments.subcommand, *arguments.words])
