"""The training loop of every learner: drain the queue, update, publish, write TensorBoard's curves, checkpoint."""

import math
import os
import time
from collections import deque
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
from ppo.evaluation import shown, speedup_of
from ppo.learner import Learner
from ppo.learners.advisor import AdvisorLearner
from ppo.learners.registry import LEARNERS
from ppo.model.backend import tf
from ppo.model.initialisation import normalised_for
from ppo.rollout.actor import Actor, Rollout
from ppo.rollout.workers import RolloutWorkers
from ppo.servers.pool import ServerPool
from ppo.servers.spot_checks import RollbackNeeded

_FAILURES_IN_A_ROW = 200
CURVE_POINTS = 10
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
        self.best_gain = evaluate(self._best) if self._best else -math.inf

    def run(self, pool: ServerPool, workers: int, points: int = 1) -> None:
        """Train to the last step. The development curve gets at least `points` after its start, over the whole run.

        If that is more than the one at the end, it also gets one at step 0.
        """
        config, first = self.state.config, self.state.progress.steps
        # The steps by which one more point is due. A periodic checkpoint settles the next.
        due = deque(sorted(step for step in {config.steps * (n + 1) // points for n in range(points)} if step > first))
        if gpus := tf.config.list_logical_devices("GPU"):
            say(f"the learner runs on {gpus[0].name}")
        actor = self._learner.actor(first, workers)
        if self._is_fresh and not actor.policy.is_advisor:  # there is no normalisation yet, so workers compute nothing
            actor = Actor(actor.policy, config, actor.environments, actor.synchronous)
        with (
            closing(Summaries(self._logdir.path, first)) as summaries,
            tqdm(desc="training", total=config.steps, initial=first, unit="step", disable=None, smoothing=0.05) as bar,
            RolloutWorkers(pool, actor, config, workers, first) as rollouts,
        ):
            try:
                if points > 1 and not first:
                    summaries.write(0, self._gains("development", self._evaluate(self.state.policy)))
                while self.state.progress.steps < config.steps:
                    acting = self.state.policy
                    self._learn(rollouts, workers, summaries, bar)
                    progress = self.state.progress
                    while len(due) > 1 and due[1] <= progress.steps:  # the run has fewer updates than points
                        summaries.write(due.popleft(), self._gains("development", self._evaluate(acting)))
                    if due[0] <= progress.steps or progress.updates % config.checkpoint_period == 0:
                        if len(due) > 1:
                            due.popleft()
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
        kind = AdvisorLearner if policy.is_advisor else LEARNERS[self.state.config.algorithm]
        return kind(policy, self.state.config, self.state.learner)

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
            **({"tries": progress.tries} if state.policy.is_advisor else {}),
        }
        actions = np.concatenate([episode.actions for episode in batch])
        summaries.write(progress.steps, {**scalars, **update.scalars, **rollouts.actor.scalars}, actions)
        bar.set_postfix_str(f"update {progress.updates}, reward {self._shown(progress.average_reward)}", refresh=False)

    def _shown(self, gain: float) -> str:
        return shown(gain, self.state.policy.objective)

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
            f"development gain {self._shown(gain)} (best {self._shown(self.best_gain)}), "
            f"learning rate {self.state.learning_rate:.3g}"
            + (f", {progress.tries} tries" if progress.tries else "")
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
            _forget_after(path, step or -1)  # a run at step 0 writes that point again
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
