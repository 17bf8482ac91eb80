"""Setting a node up like the machine that runs the command: with the same toolchain, and with its corpora as bytes."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock

from passopt import __version__
from passopt.cache import cache_folder
from passopt.compiler.toolchain import Toolchain, embedded_compiler, system_compilers, toolchain_for
from passopt.corpus.sources import open_corpora
from passopt.corpus.store import MANIFEST_FILE, Corpus
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.storage import attempting, read_bytes


@dataclass(frozen=True)
class ToolchainSpec:
    """The engine, compiler and release that a node must have to give the same bytes."""

    engine: str
    compiler_version: str
    release: str = __version__

    @classmethod
    def of(cls, toolchain: Toolchain) -> Self:
        return cls(toolchain.engine, toolchain.compiler.version)

    def toolchain(self) -> Toolchain:
        """Return this machine's toolchain of that kind. Raises ToolchainError if it has none."""
        if self.release != __version__:
            raise ToolchainError(f"it has passopt {__version__}, not {self.release[:40]}")
        compilers = system_compilers()
        if self.engine == "llvmlite":
            compilers.insert(0, embedded_compiler())
        for compiler in compilers:
            if compiler.version == self.compiler_version:
                return toolchain_for(compiler, self.engine)
        raise ToolchainError(f"it has no clang {self.compiler_version[:40]} on its PATH")


def server_options(toolchain: Toolchain) -> dict[str, str | None]:
    """Return the `engine` and `cc` with which `passopt serve` takes this toolchain."""
    is_embedded = len(toolchain.compiler.command) > 1
    return {"engine": toolchain.engine, "cc": None if is_embedded else toolchain.compiler.command[0]}


def _packed(corpus: Corpus) -> tuple[str, bytes]:
    manifest, packed = msgspec.json.encode(corpus.manifest), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(MANIFEST_FILE, manifest)
        for blob in sorted({name for entry in corpus.manifest.entries for name in entry.blobs}):
            archive.writestr(f"blobs/{blob}", read_bytes(corpus.folder / "blobs" / Path(blob).name))
    return hashlib.sha256(manifest).hexdigest(), packed.getvalue()  # the manifest names all else by its hash


def pack_corpora(paths: Sequence[Path], target: str | None, toolchain: Toolchain) -> dict[str, bytes]:
    """Return a zip file of each corpus in `paths`, by digest. Sources are compiled here, where their headers are."""
    with EnginePool(toolchain.library) as pool:
        return dict(map(_packed, open_corpora(paths, toolchain.compiler, pool, target)))


def unpacked(digest: str, fetch: Callable[[], bytes]) -> Path:
    """Return the corpus's folder in this machine's cache. Its archive is fetched only if it is not there yet."""
    folder = cache_folder() / "corpora" / digest
    with attempting(f"write {folder.parent}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                with zipfile.ZipFile(io.BytesIO(fetch())) as archive:
                    archive.extractall(folder.with_suffix(".partial"))
                folder.with_suffix(".partial").rename(folder)
    return folder
