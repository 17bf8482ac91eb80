"""The server's log: one JSON object for each line of standard error."""

import io
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress

from pythonjsonlogger.json import JsonFormatter

LOG = logging.getLogger("passopt.server")
LOG.addHandler(logging.NullHandler())

_LINES_WAITING = 10_000
_FLUSH_SECONDS = 1.0


class _Lines(logging.Handler):
    """Writes to standard error, and drops lines that nobody reads. A StreamHandler would block every call."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.Queue[str] = queue.Queue(_LINES_WAITING)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def _write(self) -> None:
        while line := self._waiting.get():
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(self.format(record))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait("")
        self._writer.join(_FLUSH_SECONDS)


class _Notices(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            LOG.warning("notice", extra={"text": text.strip()})
        return len(text)


@contextmanager
def json_logs(level: str, notices: bool = True) -> Iterator[None]:
    """Write all logging as JSON lines. With `notices`, plain text for standard error becomes such records too."""
    handler, names = _Lines(), {"levelname": "level", "message": "event", "exc_info": "traceback"}
    handler.setFormatter(JsonFormatter(["levelname", "message"], rename_fields=names, timestamp="time"))
    handler.setLevel(level.upper())
    LOG.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        with redirect_stderr(_Notices()) if notices else nullcontext():
            yield
    finally:
        logging.root.removeHandler(handler)
        handler.finish()
