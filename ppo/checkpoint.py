"""A run's state, as one .npz file that is replaced atomically, and the folder that holds it with the run's policies."""

import io
import math
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from msgspec import Struct, structs

from passopt.errors import InputError, PassoptError
from passopt.policy.advice import ADVISOR_FEATURES
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import (
    NETWORKS,
    RUN_POLICIES,
    SPEC_FILE,
    AdvisorSpec,
    Floats,
    Layers,
    Policy,
    check_inputs,
    inlining_advisor,
    read_advisors,
    read_policy,
    stored_advisors,
)
from passopt.storage import parse_versioned, read_bytes, remove_partial_files, write_atomically
from ppo.config import Config
from ppo.rollout.actor import Rollout

# 2 adds speed, other learners, options and defaults, and 3 advisors. A run is written in the oldest that can hold it.
CHECKPOINT_VERSION = 3
_BEST, _LATEST = RUN_POLICIES
_CHECKPOINT, _START = "checkpoint.npz", "start.npz"
_AVERAGED_EPISODES = 200
_LEAST_RATIO = 1e-6  # a function can shrink to nothing
# Versions 1 and 2 had a network for the inlining advisor, and did not store the names of its inputs.
_INLINER_FEATURES = (
    *("forced", "local", "shared", "address_taken", "in_baseline", "baseline_bytes", "instructions", "blocks"),
    *("staged_instructions", "staged_blocks", "arguments", "sites", "staged_sites", "callers", "constant_arguments"),
    *("calls_made", "affected", "affected_instructions", "largest_caller", "copied_instructions", "inline_hint"),
    *("no_return", "no_unwind", "unwind_table", "EM_X86_64", "EM_AARCH64", "EM_ARM", "EM_RISCV"),
)


class RunProgress(Struct, frozen=True):
    """A run's counters, and the sums from which its overall gain follows."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    decay: float = 1.0  # of the learning rates, so far
    average_reward: float = 0.0
    baseline_bytes: int = 0  # over all episodes
    saved_bytes: float = 0.0
    failures: dict[str, int] = {}  # dropped episodes, or for speed failed steps, by reason
    log_ratios: float = 0.0  # of cost to baseline cost, summed over all episodes
    tries: int = 0  # that an advisor's episodes have measured
    gains: float = 0.0  # summed over all episodes

    def with_rollout(self, rollout: Rollout) -> Self:
        """Return the counters with the steps, episodes and failures of `rollout` added."""
        progress = self
        for outcome in rollout.outcomes:
            weight = 1 / min(progress.episodes + 1, _AVERAGED_EPISODES)
            progress = structs.replace(
                progress,
                episodes=progress.episodes + 1,
                average_reward=progress.average_reward + weight * (outcome.gain - progress.average_reward),
                baseline_bytes=progress.baseline_bytes + outcome.baseline_cost,
                saved_bytes=progress.saved_bytes + round(outcome.gain * outcome.baseline_cost),
                log_ratios=progress.log_ratios + math.log(max(_LEAST_RATIO, 1 - outcome.gain)),
                gains=progress.gains + outcome.gain,
            )
        failures = dict(Counter(rollout.failures) + Counter(self.failures))
        return structs.replace(
            progress, steps=self.steps + rollout.steps, tries=self.tries + rollout.tries, failures=failures
        )

    def with_update(self, config: Config) -> Self:
        factor = 1 if (self.updates + 1) % config.decay_period else config.decay_factor
        return structs.replace(self, updates=self.updates + 1, decay=self.decay * factor)

    def overall_gain(self, objective: str) -> float:
        """Return the gain of all episodes so far: by total bytes, for speed by geometric mean, else by mean."""
        if objective in ADVISOR_FEATURES:
            return self.gains / max(1, self.episodes)
        if objective == "speed":
            return 1 - math.exp(self.log_ratios / max(1, self.episodes))
        return self.saved_bytes / max(1, self.baseline_bytes)


class Origin(Struct, frozen=True):
    """The policy that a run started from."""

    name: str
    training: dict[str, Any]


class RunSources(Struct, frozen=True):
    """What a run trains on. Paths are absolute, and are bytes since a file's name need not be text."""

    corpus: tuple[bytes, ...] = ()
    target: str | None = None
    workloads: tuple[bytes, ...] = ()
    profiler: str | None = None
    noise: bytes | None = None
    remote: bool = False  # it has had only servers that the user named, whose corpus it does not know


class _CheckpointHeader(Struct, frozen=True, kw_only=True):
    version: int
    objective: str = "size"
    config: Config
    progress: RunProgress
    origin: Origin | None
    features: tuple[str, ...]
    actions: tuple[str, ...]
    habits: ProjectDefaults | None = None
    advisors: dict[str, AdvisorSpec] = {}
    sources: RunSources | None = None


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume a run."""

    config: Config
    policy: Policy
    origin: Origin | None
    progress: RunProgress
    learner: Mapping[str, Floats]  # the learner's own arrays, such as its optimisers' moments
    sources: RunSources | None = None  # earlier releases did not store them

    @property
    def decay(self) -> float:
        """The factor on both learning rates in the next update."""
        if self.config.algorithm == "a2c":
            return max(0.0, 1 - self.progress.steps / self.config.steps)
        return self.progress.decay

    @property
    def learning_rate(self) -> float:
        """The actor's learning rate in the next update."""
        return self.config.actor_learning_rate * self.decay

    def exported(self) -> Policy:
        """Return the policy, with a note of how it was made."""
        names = ("steps", "updates", "episodes", *(["tries"] if self.policy.is_advisor else []))
        counts = {name: getattr(self.progress, name) for name in names}
        details = msgspec.to_builtins({"config": self.config, "origin": self.origin})
        return replace(self.policy, training={"method": self.config.algorithm} | counts | details)

    def save(self, path: Path) -> None:
        policy = self.policy
        is_plain = policy.objective == "size" and self.config.algorithm == "ppo" and not self.config.options
        advisors, of_advisors = stored_advisors(policy)
        header = _CheckpointHeader(
            advisors=advisors,
            habits=policy.defaults,
            version=3 if advisors or policy.is_advisor else 1 if is_plain and not policy.defaults else 2,
            objective=policy.objective,
            config=self.config,
            progress=self.progress,
            origin=self.origin,
            sources=self.sources,
            features=policy.features,
            actions=policy.action_names,
        )
        arrays: dict[str, Any] = {f"learner/{name}": array for name, array in self.learner.items()} | of_advisors
        for network in NETWORKS:
            arrays |= layer_arrays(network, getattr(policy, network))
        packed, text = io.BytesIO(), np.frombuffer(msgspec.json.encode(header), np.uint8)
        np.savez(packed, header=text, mean=policy.mean, deviation=policy.deviation, **arrays)
        write_atomically(path, packed.getvalue(), durable=True)


def layer_arrays(network: str, layers: Layers) -> dict[str, Floats]:
    return {
        f"{network}/{index}/{part}": array
        for index, layer in enumerate(layers)
        for part, array in zip(("kernel", "bias"), layer, strict=True)
    }


def stored_layers(arrays: Mapping[str, Floats], network: str) -> Layers:
    """Return the layers that `layer_arrays` stored under this name, or none."""
    depth = sum(name.startswith(f"{network}/") for name in arrays) // 2
    return [(arrays[f"{network}/{index}/kernel"], arrays[f"{network}/{index}/bias"]) for index in range(depth)]


def load_checkpoint(path: Path, unchecked: bool = False) -> Checkpoint:
    """Read a checkpoint of any version so far. `unchecked` lets in passes from outside the catalogue."""
    try:
        with np.load(io.BytesIO(read_bytes(path)), allow_pickle=False) as archive:
            document = msgspec.json.decode(archive["header"].tobytes())
            header = parse_versioned(document, _CheckpointHeader, "checkpoint", CHECKPOINT_VERSION, str(path))
            arrays = dict(archive)
        networks: dict[str, Any] = {network: stored_layers(arrays, network) for network in NETWORKS}
        mean, deviation, ranker = arrays["mean"], arrays["deviation"], stored_layers(arrays, "inliner")
    except PassoptError:
        raise
    except Exception as error:  # NumPy passes on whatever zipfile, a decompressor or Python's parser raises
        raise InputError(f"{path} is corrupt: train in another folder, with --init {path.parent}") from error
    if header.config.pipelines and not unchecked:
        raise InputError(f"the run in {path.parent} has pipelines of your own: give --unchecked-passes")
    policy = Policy(
        header.features,
        header.actions,
        mean,
        deviation,
        objective=header.objective,
        defaults=header.habits,
        unchecked=unchecked,
        **networks,
    )
    try:
        check_inputs(policy)
        policy = policy.with_advisors(*read_advisors(header.advisors, arrays).values())
        if ranker:
            policy = policy.with_advisors(inlining_advisor(ranker, _INLINER_FEATURES))
    except InputError as error:
        raise InputError(f"cannot resume from {path}: {error}") from error
    learner = {name.removeprefix("learner/"): array for name, array in arrays.items() if name.startswith("learner/")}
    return Checkpoint(header.config, policy, header.origin, header.progress, learner, header.sources)


@dataclass(frozen=True)
class Logdir:
    """A run's folder: its first and last checkpoint, its latest and best policies, and its TensorBoard events."""

    path: Path
    unchecked: bool = False  # lets in passes from outside the catalogue

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / _CHECKPOINT).exists()

    def checkpoint(self) -> Checkpoint | None:
        return load_checkpoint(self.path / _CHECKPOINT, self.unchecked) if self.has_checkpoint else None

    def start(self) -> Policy | None:
        """Return the policy that the run began with, unless an earlier release began it."""
        return load_checkpoint(self.path / _START, self.unchecked).policy if (self.path / _START).exists() else None

    def save_start(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self.path / _START)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self.path / _CHECKPOINT)
        checkpoint.exported().save(self.path / _LATEST)

    def save_whole(self, checkpoint: Checkpoint, best: Policy | None) -> None:
        """Make the folder hold this state and this best policy, or none. The checkpoint is written last."""
        checkpoint.exported().save(self.path / _LATEST)
        if best:
            self.save_best(best)
        else:
            shutil.rmtree(self.path / _BEST, ignore_errors=True)
        checkpoint.save(self.path / _CHECKPOINT)

    def best(self) -> Policy | None:
        folder = self.path / _BEST
        return read_policy(folder, self.unchecked) if (folder / SPEC_FILE).exists() else None

    def save_best(self, policy: Policy) -> None:
        policy.save(self.path / _BEST)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one trainer. If this made the folder and nothing was written there, remove it again."""
        lock = FileLock(self.path / "train.lock", blocking=False)
        try:
            is_new = not self.path.exists()
            self._refuse_foreign_policy()
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another passopt train is using {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error
        try:
            for name in ("", *RUN_POLICIES):
                remove_partial_files(self.path / name)
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def _refuse_foreign_policy(self) -> None:
        names = ("",) if self.has_checkpoint else ("", *RUN_POLICIES)
        if any((self.path / name / SPEC_FILE).exists() for name in names):
            raise InputError(
                f"{self.path} holds a policy but no run to resume: train in another folder, with --init {self.path}"
            )
