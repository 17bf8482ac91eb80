"""The IR of a workspace's libraries. Without LTO their archives hold only machine code, so it is kept beside them."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack

from passopt.cache import cache_key
from passopt.engines.interface import KEEP_USE_ORDER
from passopt.errors import PassoptError
from passopt.launcher.baseline import run_captured
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.results import CompilerFailed
from passopt.storage import write_atomically

_SUFFIX = ".passopt"


class KeptLibrary(Struct, frozen=True):
    """A second build of an archive, which differs from the first only in the numbers that end local symbols."""

    digest: bytes  # of the first
    archive: bytes
    modules: list[tuple[bytes, bytes]]  # the bitcode and the object of each member


def run_keeping_ir(call: RustcCall, folder: Path, *more: str) -> None:
    """Do a call again in `folder`, with the IR of each object left beside it. Raises PassoptError or CompilerFailed."""
    asking = ("-Csave-temps", f"-Cllvm-args={KEEP_USE_ORDER}", *more)
    if status := run_captured([*call.redirected(folder), *asking]).returncode:
        raise CompilerFailed(status) if status < 0 else PassoptError("rustc fails in a scratch folder")


def with_bitcode(objects: Iterable[Path]) -> dict[Path, bytes]:
    """Return the IR of those `objects` for which rustc has left any."""
    return {path: bitcode.read_bytes() for path in objects if (bitcode := path.with_suffix(".bc")).exists()}


def keep_library(call: RustcCall) -> int:
    """Store the IR of the archive that `call` has written. Return 0, or minus the signal that killed rustc."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch, suppress(PassoptError, OSError):
        try:
            run_keeping_ir(call, Path(scratch))
        except CompilerFailed as failure:
            return failure.status
        found = with_bitcode(sorted(Path(scratch).glob("*.o")))
        modules = [(bitcode, path.read_bytes()) for path, bitcode in found.items()]
        kept = KeptLibrary(cache_key(call.archive.read_bytes()), Path(scratch, call.archive.name).read_bytes(), modules)
        write_atomically(call.archive.with_suffix(_SUFFIX), msgpack.encode(kept))
    return 0


def kept_library(archive: Path) -> KeptLibrary | None:
    """Return what was stored for `archive`, unless it has been built again since."""
    with suppress(OSError, DecodeError):
        kept = msgpack.decode(archive.with_suffix(_SUFFIX).read_bytes(), type=KeptLibrary)
        return kept if kept.digest == cache_key(archive.read_bytes()) else None
    return None
