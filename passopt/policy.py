"""The policy in NumPy: a folder of weights and a spec. Inference and rollout workers act with it."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from passopt.actions import ActionSet
from passopt.episode import ARCHITECTURES, observation_names
from passopt.errors import InputError, LimitError, PassoptError
from passopt.inlining import FLIP_FEATURE_NAMES
from passopt.storage import read_bytes, read_versioned, write_atomically, write_json

POLICY_VERSION = 1
SPEC_FILE = "policy.json"
SHIPPED_POLICY = Path(__file__).parent / "policies" / "size"
RUN_POLICIES = ("best", "policy")  # folders of a training run, in order of preference
OBSERVATION_CLIP = 5.0
REWARD_SCALE = 100.0  # the critic speaks in percent
MAX_WEIGHT_BYTES = 256 << 20

Floats = NDArray[np.float32]
Layers = Sequence[tuple[Floats, Floats]]  # kernel (inputs by outputs) and bias; ReLU between layers


def forward(layers: Layers, inputs: Floats) -> Floats:
    for kernel, bias in layers[:-1]:
        inputs = np.maximum(inputs @ kernel + bias, 0)
    return inputs @ layers[-1][0] + layers[-1][1]


def masked_log_softmax(logits: Floats, mask: NDArray[np.bool_]) -> Floats:
    shifted = np.where(mask, logits, np.float32(-np.inf))
    shifted = shifted - shifted.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


class PolicySpec(Struct, frozen=True, kw_only=True):
    version: int = POLICY_VERSION
    objective: str = "size"
    weights: str = "weights.npz"
    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    actions: tuple[str, ...]
    inlining_features: tuple[str, ...] = ()
    training: dict[str, Any] = {}  # how it was made, for people to read


@dataclass(frozen=True)
class Policy:
    features: tuple[str, ...]
    action_names: tuple[str, ...]
    mean: Floats
    deviation: Floats
    actor: Layers  # observation to a logit for each action
    critic: Layers  # observation to the gain still to come
    inliner: Layers = ()  # a flip's features and architecture to the log of the bytes that it should save
    objective: str = "size"
    training: Mapping[str, Any] | None = None
    unchecked: bool = False

    @cached_property
    def actions(self) -> ActionSet:
        return ActionSet(self.action_names, self.unchecked)

    def normalise(self, observations: Floats) -> Floats:
        return np.clip((observations - self.mean) / self.deviation, -OBSERVATION_CLIP, OBSERVATION_CLIP)

    def log_probabilities(self, observations: Floats, masks: NDArray[np.bool_]) -> Floats:
        return masked_log_softmax(forward(self.actor, self.normalise(observations)), masks)

    def value(self, observations: Floats) -> Floats:
        return forward(self.critic, self.normalise(observations))[..., 0]

    def save(self, folder: Path) -> None:
        """The spec names its weights by their hash and is written last, so the folder always holds a whole policy."""
        arrays: dict[str, Any] = {
            f"{network}_{index}_{part}": array
            for network in ("actor", "critic", "inliner")
            for index, layer in enumerate(getattr(self, network))
            for part, array in zip(("kernel", "bias"), layer, strict=True)
        }
        packed = io.BytesIO()
        np.savez_compressed(packed, **arrays)
        name = f"weights-{hashlib.sha256(packed.getvalue()).hexdigest()[:12]}.npz"
        spec = PolicySpec(
            objective=self.objective,
            weights=name,
            features=self.features,
            mean=tuple(self.mean.tolist()),
            deviation=tuple(self.deviation.tolist()),
            actions=self.action_names,
            inlining_features=(*FLIP_FEATURE_NAMES, *ARCHITECTURES) if self.inliner else (),
            training=dict(self.training or {}),
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PassoptError(f"cannot write {folder}: {error.strerror}") from error
        write_atomically(folder / name, packed.getvalue())
        write_json(folder / SPEC_FILE, msgspec.to_builtins(spec))
        for old in folder.glob("weights-*.npz"):
            if old.name != name:
                old.unlink()


def find_policy(folder: Path | None = None) -> Path:
    """The folder that holds the spec: `folder` itself, the best policy of a training run in it, or the shipped one."""
    folder = folder or SHIPPED_POLICY
    for candidate in (folder, *(folder / name for name in RUN_POLICIES)):
        if (candidate / SPEC_FILE).is_file():
            return candidate
    raise InputError(f"there is no policy in {folder}")


def _read_arrays(path: Path) -> dict[str, Floats]:
    try:
        with np.load(io.BytesIO(read_bytes(path, MAX_WEIGHT_BYTES)), allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_WEIGHT_BYTES:
                raise LimitError(f"{path} unpacks to more than the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
            return {name: np.asarray(archive[name], np.float32) for name in archive.files}
    except (
        ValueError,
        TypeError,
        OSError,
        EOFError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is corrupt: it is not an archive of weights") from error


def _layers(arrays: Mapping[str, Floats], network: str, inputs: int, outputs: int) -> Layers:
    layers: list[tuple[Floats, Floats]] = []
    while (kernel := arrays.get(f"{network}_{len(layers)}_kernel")) is not None:
        bias = arrays.get(f"{network}_{len(layers)}_bias")
        if bias is None or bias.ndim != 1 or kernel.shape != (inputs, len(bias)):
            raise InputError(f"its {network} does not fit its spec")
        if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
            raise InputError(f"its {network} has weights that are not finite")
        layers.append((kernel, bias))
        inputs = len(bias)
    if not layers or inputs != outputs:
        raise InputError(f"its {network} does not fit its spec")
    return layers


def load_policy(folder: Path | None = None, unchecked: bool = False) -> Policy:
    """Load and check a policy folder or a training run's. `unchecked` lets in passes from outside the catalogue."""
    folder = find_policy(folder)
    spec = read_versioned(folder / SPEC_FILE, PolicySpec, "policy", POLICY_VERSION)
    if not spec.weights.isprintable() or Path(spec.weights).name != spec.weights:
        raise InputError(f"the policy in {folder} names weights outside its folder")
    arrays = _read_arrays(folder / spec.weights)
    mean, deviation = np.array(spec.mean, np.float32), np.array(spec.deviation, np.float32)
    width, flip_features = len(spec.features), (*FLIP_FEATURE_NAMES, *ARCHITECTURES)
    try:
        policy = Policy(
            features=spec.features,
            action_names=spec.actions,
            mean=mean,
            deviation=deviation,
            actor=_layers(arrays, "actor", width, len(spec.actions)),
            critic=_layers(arrays, "critic", width, 1),
            inliner=_layers(arrays, "inliner", len(flip_features), 1) if spec.inlining_features else (),
            objective=spec.objective,
            training=spec.training,
            unchecked=unchecked,
        )
        if spec.features != observation_names(policy.actions) or spec.inlining_features not in ((), flip_features):
            raise InputError("its features are not those that this passopt computes")
        if not (len(mean) == len(deviation) == width and np.isfinite(mean).all() and (deviation > 0).all()):
            raise InputError("its normalisation does not fit its features")
    except InputError as error:
        raise InputError(f"cannot use the policy in {folder}: {error}") from error
    return policy
