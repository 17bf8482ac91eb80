"""Handing a call's output to the user: once, and finished."""

import os
from pathlib import Path

from passopt.launcher.calls import Call, Declined
from passopt.storage import write_atomically


def terminal() -> str:
    """Return all that decides how the compiler lays out and colours its diagnostics."""
    return repr([os.environ.get(name) for name in ("TERM", "NO_COLOR", "COLUMNS")]) if os.isatty(2) else ""


def check_writable(call: Call) -> None:
    """Raise Declined unless the output can simply be replaced. What else happens is for the compiler to say."""
    locked = os.path.exists(call.output) and not os.access(call.output, os.W_OK)
    if locked or not os.access(os.path.dirname(call.output) or ".", os.W_OK | os.X_OK):
        raise Declined("the output cannot be replaced")


def show(stdout: bytes, stderr: bytes) -> None:
    """Print what the compiler printed. Nothing stays in a buffer, where it could change the exit code later."""
    for descriptor, text in ((1, stdout), (2, stderr)):
        while text:
            text = text[os.write(descriptor, text) :]


def rewrite(path: str, content: bytes) -> None:
    """Replace a side file. The compiler writes those through a symbolic link."""
    write_atomically(Path(os.path.realpath(path)), content)
