"""Running the user's own command, and putting a smaller file in place of what it wrote."""

import os
import subprocess
from contextlib import suppress

from passopt.errors import ToolchainError


def run_own_command(words: list[str], capture: bool = False) -> subprocess.CompletedProcess[bytes]:
    """The return code is as a shell reports it."""
    try:
        done = subprocess.run(words, capture_output=capture, close_fds=False)
    except OSError as error:
        raise ToolchainError(f"cannot run the compiler {words[0]}: {error.strerror}") from error
    if done.returncode < 0:
        done.returncode = 128 - done.returncode
    return done


def swap_in(path: str, content: bytes) -> None:
    """Whole or not at all. The old time stays, or a source saved during the search would look already built."""
    old, partial = os.stat(path), f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(content)
        os.chmod(partial, old.st_mode)
        os.utime(partial, ns=(old.st_atime_ns, old.st_mtime_ns))
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
