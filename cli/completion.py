"""`passopt completion`: a script that completes commands, flags and paths in a shell."""

import importlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

import shtab


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'For bash, put this in ~/.bashrc: eval "$(passopt completion bash)"'
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run(arguments: Namespace) -> int:
    for name, command in arguments.commands.items():
        if name != "completion":  # which has its arguments already
            importlib.import_module(f"cli.{name}").add_arguments(command)
        for action in command._actions:
            if action.type is Path or action.metavar in ("PATH", "DIR|random", "ARGS"):
                action.complete = shtab.FILE
    print(shtab.complete(arguments.parser, arguments.shell))
    return 0
