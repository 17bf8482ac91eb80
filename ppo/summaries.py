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
    """Writes a run's curves from `step` on. What a killed run wrote past that is cut off, so no curve doubles back."""

    def __init__(self, folder: Path, step: int) -> None:
        folder = folder.resolve()  # TensorFlow would take some names for URLs
        for path in folder.glob(_PATTERN.format("*")):
            _forget_after(path, step)
        self._folder = folder
        with self._writing():
            self._file = tf.io.TFRecordWriter(str(folder / _PATTERN.format(time.time_ns())))
        self._append(Event(file_version="brain.Event:2"))

    def write(self, step: int, scalars: Mapping[str, float], actions: NDArray[np.int32] | None = None) -> None:
        """Add a point to each curve of `scalars`, and a histogram of `actions` with a bucket for each action."""
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        if actions is not None:
            counts, histogram = np.bincount(actions), summary.value.add(tag="actions").histo
            histogram.min, histogram.max, histogram.num = -0.5, len(counts) - 0.5, len(actions)
            histogram.sum, histogram.sum_squares = float(actions.sum()), float(np.square(actions, dtype=float).sum())
            histogram.bucket_limit.extend(np.arange(len(counts)) + 0.5)
            histogram.bucket.extend(counts.tolist())
        self._append(Event(step=step, summary=summary))

    def close(self) -> None:
        with suppress(tf.errors.OpError):  # each event was flushed, so the error has been raised already
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise PassoptError(f"cannot write the curves in {self._folder}: {error.message}") from error

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._writing():
            self._file.write(event.SerializeToString())
            self._file.flush()
