"""A bounded store of results by content, safe for many processes and for kill -9. Losing it loses only time."""

import hashlib
import os
import sqlite3
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import msgpack

from passopt.errors import PassoptError

DEFAULT_MAX_BYTES = 2 << 30
_REFRESH_SECONDS = 3600  # a hit is written back at most this often, so that reading stays reading
_KEEP_SHARE = 0.8  # of the bound, after an eviction


def cache_folder() -> Path:
    if chosen := os.environ.get("PASSOPT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # slow to load, for a launcher

    return platformdirs.user_cache_path("passopt")


def cache_key(*parts: object) -> bytes:
    return hashlib.blake2b(msgpack.encode(parts, order="deterministic"), digest_size=20).digest()


@cache
def code_identity() -> bytes:
    """Of the code that runs in a compile worker, so that another release's results are never taken."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("engines/*.py")), package / "features.py", package / "survey.py"]
    return cache_key([file.read_bytes() for file in files if file.name != "pool.py"])


class Cache:
    def __init__(self, path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self._database.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, used REAL, value BLOB);"
                "CREATE INDEX IF NOT EXISTS by_use ON results (used);"
            )
        except (OSError, sqlite3.Error) as error:
            raise PassoptError(f"cannot use the cache {path}: {error}") from error

    def get(self, key: bytes) -> bytes | None:
        with self._lock, suppress(sqlite3.Error):
            if row := self._database.execute("SELECT used, value FROM results WHERE key = ?", (key,)).fetchone():
                if time.time() - row[0] > _REFRESH_SECONDS:
                    self._database.execute("UPDATE results SET used = ? WHERE key = ?", (time.time(), key))
                return bytes(row[1])
        return None

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock, suppress(sqlite3.Error):
            self._database.execute("REPLACE INTO results VALUES (?, ?, ?)", (key, time.time(), value))
            if self._bytes() > self._max_bytes:
                self._evict()

    def _bytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self._database.execute(query).fetchone()[0])

    def _evict(self) -> None:
        oldest = "SELECT key FROM results ORDER BY used LIMIT (SELECT count(*) / 20 + 1 FROM results)"
        while self._bytes() > _KEEP_SHARE * self._max_bytes:
            if not self._database.execute(f"DELETE FROM results WHERE key IN ({oldest})").rowcount:
                return

    def close(self) -> None:
        self._database.close()
