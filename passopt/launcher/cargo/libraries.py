"""The IR of a workspace's libraries. Without LTO their archives hold only machine code, so it is kept beside them."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, msgpack

from passopt.errors import PassoptError
from passopt.launcher.baseline import run_captured
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.results import CompilerFailed
from passopt.storage import write_atomically

Members = list[tuple[bytes, bytes]]  # the bitcode and the object of each

LINK_LISTING = "link.txt"
_SUFFIX = ".passopt"


def run_keeping_ir(call: RustcCall, folder: Path, *more: str) -> None:
    """Do a call again in `folder`, with the IR of each object left beside it. Raises PassoptError or CompilerFailed."""
    listing = f"--print=link-args={folder / LINK_LISTING}"  # it also keeps sccache from answering, with no IR
    if status := run_captured([*call.redirected(folder), "-Csave-temps", listing, *more]).returncode:
        raise CompilerFailed(status) if status < 0 else PassoptError("rustc fails in a scratch folder")


def with_bitcode(objects: Iterable[Path]) -> dict[Path, bytes]:
    """Return the IR of those `objects` for which rustc has left any."""
    return {path: bitcode.read_bytes() for path in objects if (bitcode := path.with_suffix(".bc")).exists()}


def keep_members(call: RustcCall) -> int:
    """Store the IR of the archive that `call` has written. Return 0, or minus the signal that killed rustc."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch, suppress(PassoptError, OSError):
        try:
            run_keeping_ir(call, Path(scratch))
        except CompilerFailed as failure:
            return failure.status
        found = with_bitcode(sorted(Path(scratch).glob("*.o")))
        members = [(bitcode, path.read_bytes()) for path, bitcode in found.items()]
        write_atomically(call.archive.with_suffix(_SUFFIX), msgpack.encode(members))
    return 0


def kept_members(archive: Path) -> Members:
    """Return what was stored for `archive`, if that holds those very objects."""
    with suppress(OSError, DecodeError):
        members, whole = msgpack.decode(archive.with_suffix(_SUFFIX).read_bytes(), type=Members), archive.read_bytes()
        return members if all(content in whole for _, content in members) else []
    return []
