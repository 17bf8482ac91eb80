"""TensorBoard's curves, over environment steps."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from passopt.errors import PassoptError
from ppo.model.backend import tf

_PATTERN = "events.out.tfevents.{}.passopt"
_RECORD_FRAMING_BYTES = 16  # a length and two checksums


def _forget_after(path: Path, step: int) -> None:
    size = 0
    for record in RawEventFileLoader(str(path)).Load():
        if Event.FromString(record).step > step:
            break
        size += len(record) + _RECORD_FRAMING_BYTES
    os.truncate(path, size)


class Summaries:
    """Goes on from `step`. What a killed run wrote past its last checkpoint is cut off, so no curve doubles back."""

    def __init__(self, folder: Path, step: int) -> None:
        folder = folder.resolve()  # TensorFlow would take some names for URLs
        for path in folder.glob(_PATTERN.format("*")):
            _forget_after(path, step)
        self._folder = folder
        with self._writing():
            self._file = tf.io.TFRecordWriter(str(folder / _PATTERN.format(time.time_ns())))
        self._write(Event(file_version="brain.Event:2"))

    def scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def histogram(self, step: int, tag: str, indices: NDArray[np.int32]) -> None:
        """With one bucket for each whole number."""
        counts, value = np.bincount(indices), Summary.Value(tag=tag)
        value.histo.min, value.histo.max, value.histo.num = -0.5, len(counts) - 0.5, len(indices)
        value.histo.sum, value.histo.sum_squares = float(indices.sum()), float(np.square(indices, dtype=float).sum())
        value.histo.bucket_limit.extend(np.arange(len(counts)) + 0.5)
        value.histo.bucket.extend(counts.tolist())
        self._write(Event(step=step, summary=Summary(value=[value])))

    def close(self) -> None:
        with suppress(tf.errors.OpError):  # each event was flushed, so the error has been raised already
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise PassoptError(f"cannot write the curves in {self._folder}: {error.message}") from error

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._writing():
            self._file.write(event.SerializeToString())
            self._file.flush()
