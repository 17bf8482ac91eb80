"""A corpus as bytes, for nodes that share no files with this machine."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from passopt.cache import cache_folder
from passopt.compiler.toolchain import Toolchain
from passopt.corpus.sources import open_corpora
from passopt.corpus.store import MANIFEST_FILE, Corpus
from passopt.engines.pool import EnginePool
from passopt.storage import attempting, read_bytes


@dataclass(frozen=True)
class CorpusArchive:
    """A corpus as one zip file."""

    digest: str  # of the manifest, which names all else by its hash
    archive: bytes


def _packed(corpus: Corpus) -> CorpusArchive:
    manifest, packed = msgspec.json.encode(corpus.manifest), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(MANIFEST_FILE, manifest)
        for blob in sorted({name for entry in corpus.manifest.entries for name in (entry.bitcode, entry.baseline)}):
            archive.writestr(f"blobs/{blob}", read_bytes(corpus.folder / "blobs" / Path(blob).name))
    return CorpusArchive(hashlib.sha256(manifest).hexdigest(), packed.getvalue())


def pack_corpora(paths: Sequence[Path], target: str | None, toolchain: Toolchain) -> list[CorpusArchive]:
    """Return an archive of each corpus in `paths`. Sources are compiled here, where their headers are."""
    with EnginePool(toolchain.library) as pool:
        return [_packed(corpus) for corpus in open_corpora(paths, toolchain.compiler, pool, target)]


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
