"""The training loop of every learner: drain the queue, update, publish, write TensorBoard's curves, checkpoint."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tqdm import tqdm

from passopt.errors import PassoptError
from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir, RunProgress
from ppo.console import GOOD, NEWS, TROUBLE, say
from ppo.evaluation import speedup_of
from ppo.learner import Learner
from ppo.learners.registry import LEARNERS
from ppo.model.backend import tf
from ppo.model.initialisation import normalised_for
from ppo.rollout.actor import Actor, Rollout
from ppo.rollout.workers import RolloutWorkers
from ppo.servers.pool import ServerPool
from ppo.servers.spot_checks import RollbackNeeded

_FAILURES_IN_A_ROW = 200
# Fresh weights take their normalisation from the first batch, so that one is larger.
_NORMALISATION_SHARE, _MOST_NORMALISATION_STEPS = 0.04, 4096

_EVENT_FILES = "events.out.tfevents.{}.passopt"
_RECORD_FRAMING_BYTES = 16  # a length and two checksums


def _dropped(progress: RunProgress) -> str:
    return ", ".join(f"{count} by {reason}" for reason, count in sorted(progress.failures.items()))


class Trainer:
    """Trains a run to its last step, and keeps the policy that `evaluate` gives the highest gain as the best.

    `state` is replaced whole after each update, so whatever ends the run, there is a sound one to save. `guard` is
    shown the state and the best policy before episodes change either, and may raise RollbackNeeded.
    """

    def __init__(
        self,
        state: Checkpoint,
        logdir: Logdir,
        evaluate: Callable[[Policy], float],
        guard: Callable[[Checkpoint, Policy | None], None] = lambda state, best: None,
    ) -> None:
        self.state, self._logdir, self._evaluate, self._guard = state, logdir, evaluate, guard
        self._learner = self._learner_of(state.policy)
        # Measured again on each start: the corpus may be another than last time.
        self._best: Policy | None = logdir.best() or (state.policy if state.origin else None)
        self.best_gain = evaluate(self._best) if self._best else -1.0

    def run(self, pool: ServerPool, workers: int) -> None:
        config, first = self.state.config, self.state.progress.steps
        if gpus := tf.config.list_logical_devices("GPU"):
            say(f"the learner runs on {gpus[0].name}")
        actor = self._learner.actor(first, workers)
        if self._is_fresh:  # there is no normalisation yet, so workers can compute nothing for the learner
            actor = Actor(actor.policy, config, actor.environments, actor.synchronous)
        with (
            closing(Summaries(self._logdir.path, first)) as summaries,
            tqdm(desc="training", total=config.steps, initial=first, unit="step", disable=None, smoothing=0.05) as bar,
            RolloutWorkers(pool, actor, config, workers, first) as rollouts,
        ):
            try:
                while self.state.progress.steps < config.steps:
                    self._learn(rollouts, workers, summaries, bar)
                    progress = self.state.progress
                    if progress.steps >= config.steps or progress.updates % config.checkpoint_period == 0:
                        summaries.write(progress.steps, self._gains("development", self._checkpoint()))
                if first >= config.steps:
                    self._checkpoint()
            except BaseException as error:
                self._save()
                if not isinstance(error, RollbackNeeded):
                    say(f"saved at step {self.state.progress.steps}: the same command resumes", TROUBLE)
                raise

    @property
    def _is_fresh(self) -> bool:
        return not (self.state.progress.updates or self.state.origin)

    def _learner_of(self, policy: Policy) -> Learner:
        return LEARNERS[self.state.config.algorithm](policy, self.state.config, self.state.learner)

    def _gather(self, rollouts: RolloutWorkers, size: int, bar: "tqdm[None]") -> tuple[list[Rollout], RunProgress]:
        progress, taken, failures = self.state.progress, [], 0
        while size > 0 and progress.steps < self.state.config.steps and failures < _FAILURES_IN_A_ROW:
            if rollouts.actor.synchronous:
                rollouts.allow(progress.steps + size)
            rollout = rollouts.take()
            progress = progress.with_rollout(rollout)
            bar.update(rollout.steps)
            failures += len(rollout.failures)
            if rollout.trajectories:
                taken.append(rollout)
                size, failures = size - rollout.steps, 0
        if failures >= _FAILURES_IN_A_ROW or not (taken or progress.updates):
            raise PassoptError(f"the last {failures} tries all failed (in the whole run: {_dropped(progress)})")
        return taken, progress

    def _learn(self, rollouts: RolloutWorkers, workers: int, summaries: "Summaries", bar: "tqdm[None]") -> None:
        state, config, started = self.state, self.state.config, time.monotonic()
        least = min(_MOST_NORMALISATION_STEPS, int(_NORMALISATION_SHARE * config.steps)) if self._is_fresh else 0
        taken, progress = self._gather(rollouts, max(config.batch_size, least), bar)
        self._guard(state, self._best)
        if not (batch := [episode for rollout in taken for episode in rollout.trajectories]):
            self.state = replace(state, progress=progress)
            return
        if self._is_fresh:
            seen = np.concatenate([episode.observations for episode in batch])
            self._learner = self._learner_of(normalised_for(state.policy, seen))
        update = self._learner.update(batch, progress.updates, state.decay)
        rollouts.actor, progress = self._learner.actor(progress.steps, workers), progress.with_update(config)
        self.state = replace(state, policy=update.policy, progress=progress, learner=self._learner.state())

        gains = [outcome.gain for rollout in taken for outcome in rollout.outcomes]
        scalars = {
            "episode/reward": float(np.mean(gains)),
            "episode/reward_moving_average": progress.average_reward,
            "speed/steps_per_second": (progress.steps - state.progress.steps) / (time.monotonic() - started),
            **self._gains("overall", progress.overall_gain(state.policy.objective)),
            **{f"failures/{reason}": count for reason, count in progress.failures.items()},
        }
        actions = np.concatenate([episode.actions for episode in batch])
        summaries.write(progress.steps, {**scalars, **update.scalars, **rollouts.actor.scalars}, actions)
        bar.set_postfix_str(f"update {progress.updates}, reward {progress.average_reward:.2%}", refresh=False)

    def _gains(self, name: str, gain: float) -> dict[str, float]:
        speedup = {f"speedup/{name}": speedup_of(gain)} if self.state.policy.objective == "speed" else {}
        return {f"gain/{name}": gain, **speedup}

    def _save(self) -> None:
        self._logdir.save(self.state)
        if self._best:
            self._logdir.save_best(self._best)

    def _checkpoint(self) -> float:
        """Save the run, keep its policy as the best if it is, and return its gain."""
        self._save()
        gain, progress = self._evaluate(self.state.policy), self.state.progress
        self._guard(self.state, self._best)
        is_best = gain > self.best_gain
        if is_best:
            self._best, self.best_gain = self.state.exported(), gain
            self._logdir.save_best(self._best)
        say(
            f"checkpoint at update {progress.updates}, step {progress.steps}: "
            f"development gain {gain:.2%} (best {self.best_gain:.2%}), learning rate {self.state.learning_rate:.3g}"
            + (f"; failed: {_dropped(progress)}" if progress.failures else ""),
            GOOD if is_best else NEWS,
        )
        return gain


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
        for path in folder.glob(_EVENT_FILES.format("*")):
            _forget_after(path, step)
        self._folder = folder
        with self._writing():
            self._file = tf.io.TFRecordWriter(str(folder / _EVENT_FILES.format(time.time_ns())))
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
