"""A run's whole state, as one .npz file that is replaced atomically."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from passopt.episode import observation_names
from passopt.errors import InputError
from passopt.policy import Floats, Layers, Policy
from passopt.storage import parse_versioned, read_bytes, write_atomically
from ppo.config import Config

CHECKPOINT_VERSION = 1
_NETWORKS = ("actor", "critic", "inliner")


class Progress(Struct, frozen=True):
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    decay: float = 1.0  # of the learning rates, so far
    average_reward: float = 0.0
    baseline_bytes: int = 0  # over all episodes
    saved_bytes: float = 0.0
    failures: dict[str, int] = {}  # dropped episodes, or for speed failed steps, by reason
    log_speedups: float = 0.0  # for speed, summed over all episodes


class Origin(Struct, frozen=True):
    """The policy that a run went on from."""

    name: str
    training: dict[str, Any]


class _Header(Struct, frozen=True, kw_only=True):
    version: int = CHECKPOINT_VERSION
    config: Config
    progress: Progress
    origin: Origin | None
    features: tuple[str, ...]
    actions: tuple[str, ...]


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    policy: Policy
    origin: Origin | None
    progress: Progress
    learner: Mapping[str, Floats]  # the updater's own arrays, such as its optimisers' moments

    @property
    def learning_rate(self) -> float:
        """The actor's, for the next update."""
        return self.config.actor_learning_rate * self.progress.decay

    def save(self, path: Path) -> None:
        policy = self.policy
        header = _Header(
            config=self.config,
            progress=self.progress,
            origin=self.origin,
            features=policy.features,
            actions=policy.action_names,
        )
        arrays: dict[str, Any] = {f"learner/{name}": array for name, array in self.learner.items()}
        for network in _NETWORKS:
            for index, (kernel, bias) in enumerate(getattr(policy, network)):
                arrays |= {f"{network}/{index}/kernel": kernel, f"{network}/{index}/bias": bias}
        packed, text = io.BytesIO(), np.frombuffer(msgspec.json.encode(header), np.uint8)
        np.savez(packed, header=text, mean=policy.mean, deviation=policy.deviation, **arrays)
        write_atomically(path, packed.getvalue())


def _layers(arrays: Mapping[str, Floats], network: str) -> Layers:
    depth = sum(name.startswith(f"{network}/") for name in arrays) // 2
    return [(arrays[f"{network}/{index}/kernel"], arrays[f"{network}/{index}/bias"]) for index in range(depth)]


def load_checkpoint(path: Path, unchecked: bool = False) -> Checkpoint:
    """`unchecked` lets in passes from outside the catalogue."""
    try:
        with np.load(io.BytesIO(read_bytes(path)), allow_pickle=False) as archive:
            document = msgspec.json.decode(archive["header"].tobytes())
            header = parse_versioned(document, _Header, "checkpoint", CHECKPOINT_VERSION, str(path))
            arrays = dict(archive)
        actor, critic, inliner = (_layers(arrays, network) for network in _NETWORKS)
        mean, deviation = arrays["mean"], arrays["deviation"]
    except (ValueError, TypeError, KeyError, OSError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is corrupt: train in another folder, with --init {path.parent}") from error
    if header.config.pipelines and not unchecked:
        raise InputError(f"the run in {path.parent} has pipelines of your own: give --unchecked-passes")
    policy = Policy(header.features, header.actions, mean, deviation, actor, critic, inliner, unchecked=unchecked)
    if policy.features != observation_names(policy.actions):
        raise InputError(f"cannot resume from {path}: its features are not those that this passopt computes")
    learner = {name.removeprefix("learner/"): array for name, array in arrays.items() if name.startswith("learner/")}
    return Checkpoint(header.config, policy, header.origin, header.progress, learner)
