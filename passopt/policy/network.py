"""The policy in NumPy: a folder of weights and a spec. Inference and rollout workers act with it."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from passopt.errors import InputError, LimitError, PassoptError
from passopt.levers.inlining import OVERRIDE_FEATURE_NAMES
from passopt.policy.actions import ActionSet
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.episode import ARCHITECTURES, observation_names
from passopt.storage import attempting, read_bytes, read_versioned, write_atomically, write_json

POLICY_VERSION = 2  # a policy with no LSTM, repetition head or per-project defaults is written as version 1
SPEC_FILE = "policy.json"
NETWORKS = ("actor", "critic", "inliner", "lstm", "repeater")
RUN_POLICIES = ("best", "policy")  # folders of a training run, in order of preference
OBSERVATION_CLIP = 5.0
REWARD_SCALE = 100.0  # the critic predicts gains in percent
MAX_WEIGHT_BYTES = 256 << 20
MAX_REPEATS = 16
_OVERRIDE_FEATURES = (*OVERRIDE_FEATURE_NAMES, *ARCHITECTURES)

Floats = NDArray[np.float32]
Layers = Sequence[tuple[Floats, Floats]]  # kernel (inputs by outputs) and bias; ReLU between layers


def shipped_policy(objective: str = "size") -> Path:
    return Path(__file__).parents[1] / "policies" / objective


SHIPPED_POLICY = shipped_policy()


def forward(layers: Layers, inputs: Floats) -> Floats:
    for kernel, bias in layers[:-1]:
        inputs = np.maximum(inputs @ kernel + bias, 0)
    return inputs @ layers[-1][0] + layers[-1][1]


def masked_log_softmax(logits: Floats, mask: NDArray[np.bool_]) -> Floats:
    shifted = np.where(mask, logits, np.float32(-np.inf))
    shifted = shifted - shifted.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def lstm_step(kernel: Floats, bias: Floats, inputs: Floats, memory: Floats) -> tuple[Floats, Floats]:
    """Return the output, and the next memory: the output and the cell side by side. Gates are in Keras's order."""
    output, cell = np.split(memory, 2, axis=-1)
    gates = np.concatenate((inputs, output), axis=-1) @ kernel + bias
    sigmoids = 0.5 + 0.5 * np.tanh(gates / 2)  # this form cannot overflow
    input_gate, forget_gate, _, output_gate = np.split(sigmoids, 4, axis=-1)
    cell = forget_gate * cell + input_gate * np.tanh(np.split(gates, 4, axis=-1)[2])
    output = output_gate * np.tanh(cell)
    return output, np.concatenate((output, cell), axis=-1)


class Scores(NamedTuple):
    actions: Floats  # logits
    repeats: Floats  # logits for taking the action once, twice and so on
    memory: Floats  # for the function's next step


class PolicySpec(Struct, frozen=True, kw_only=True):
    """The contents of policy.json. The fields are stored keys."""

    version: int = 1
    objective: str = "size"
    weights: str = "weights.npz"
    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    actions: tuple[str, ...]
    inlining_features: tuple[str, ...] = ()
    habits: ProjectDefaults | None = None  # the stored name of the per-project defaults
    lstm_units: int = 0
    repeats: int = 1
    training: dict[str, Any] = {}  # how it was made, for people to read


@dataclass(frozen=True)
class Policy:
    """The weights of a policy, with the features and actions that they were trained on. It never changes."""

    features: tuple[str, ...]
    action_names: tuple[str, ...]
    mean: Floats
    deviation: Floats
    actor: Layers  # observation to a logit for each action
    critic: Layers  # observation to the gain still to come
    inliner: Layers = ()  # an override's features and architecture to the log of the bytes that it should save
    objective: str = "size"
    training: Mapping[str, Any] | None = None
    unchecked: bool = False
    defaults: ProjectDefaults | None = None  # of the project that it was adapted to
    lstm: Layers = ()  # the gates, and a layer that adds the LSTM's output to the actor's last hidden layer
    repeater: Layers = ()  # that hidden layer to a logit for each number of times to take the action

    @cached_property
    def actions(self) -> ActionSet:
        return ActionSet(self.action_names, self.unchecked, self.defaults)

    @property
    def lstm_units(self) -> int:
        return len(self.lstm[1][0]) if self.lstm else 0

    @property
    def repeats(self) -> int:
        """The most times in a row that one choice takes its action."""
        return len(self.repeater[-1][1]) if self.repeater else 1

    def normalise(self, observations: Floats) -> Floats:
        return np.clip((observations - self.mean) / self.deviation, -OBSERVATION_CLIP, OBSERVATION_CLIP)

    def scores(self, observations: Floats, memory: Floats | None = None) -> Scores:
        """Return the logits for one step. `memory` comes from the same functions' step before, if there was one."""
        hidden, shape = self.normalise(observations), observations.shape[:-1]
        for kernel, bias in self.actor[:-1]:
            hidden = np.maximum(hidden @ kernel + bias, 0)
        if memory is None:
            memory = np.zeros((*shape, 2 * self.lstm_units), np.float32)
        if self.lstm:
            output, memory = lstm_step(*self.lstm[0], hidden, memory)
            hidden = hidden + forward(self.lstm[1:], output)
        repeats = forward(self.repeater, hidden) if self.repeater else np.zeros((*shape, 1), np.float32)
        return Scores(forward(self.actor[-1:], hidden), repeats, memory)

    def log_probabilities(self, observations: Floats, masks: NDArray[np.bool_]) -> Floats:
        """Return the log-probability of each action. With an LSTM, they are those of an episode's first step."""
        return masked_log_softmax(self.scores(observations).actions, masks)

    def value(self, observations: Floats) -> Floats:
        return forward(self.critic, self.normalise(observations))[..., 0]

    def save(self, folder: Path) -> None:
        """Write the weights, named by their hash, and then the spec, so that `folder` always holds a whole policy."""
        arrays: dict[str, Any] = {
            f"{network}_{index}_{part}": array
            for network in NETWORKS
            for index, layer in enumerate(getattr(self, network))
            for part, array in zip(("kernel", "bias"), layer, strict=True)
        }
        packed = io.BytesIO()
        np.savez_compressed(packed, **arrays)
        name = f"weights-{hashlib.sha256(packed.getvalue()).hexdigest()[:12]}.npz"
        spec = PolicySpec(
            version=POLICY_VERSION if self.lstm or self.repeater or self.defaults else 1,
            habits=self.defaults,
            objective=self.objective,
            weights=name,
            features=self.features,
            mean=tuple(self.mean.tolist()),
            deviation=tuple(self.deviation.tolist()),
            actions=self.action_names,
            inlining_features=_OVERRIDE_FEATURES if self.inliner else (),
            lstm_units=self.lstm_units,
            repeats=self.repeats,
            training=dict(self.training or {}),
        )
        with attempting(f"write {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        # Each is on the disk before the next step, or a power cut could leave a spec without its weights.
        write_atomically(folder / name, packed.getvalue(), durable=True)
        write_json(folder / SPEC_FILE, msgspec.to_builtins(spec), durable=True)
        for old in folder.glob("weights-*.npz"):
            if old.name != name:
                old.unlink()


def find_policy(folder: Path | None = None) -> Path:
    """Return the folder with the spec: `folder`, the best policy of a training run in it, or the shipped one."""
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
    except PassoptError:
        raise
    except Exception as error:  # NumPy passes on whatever zipfile, a decompressor or Python's parser raises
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


def _lstm(arrays: Mapping[str, Floats], width: int, units: int) -> Layers:
    """Return the LSTM's gates and its output layer. Their shapes do not chain, so each is checked alone."""
    gates = {name: array for name, array in arrays.items() if name.startswith("lstm_0_")}
    output = {name.replace("_1_", "_0_"): array for name, array in arrays.items() if name.startswith("lstm_1_")}
    return [*_layers(gates, "lstm", width + units, 4 * units), *_layers(output, "lstm", units, width)]


def load_policy(folder: Path | None = None, unchecked: bool = False) -> Policy:
    """Load and check a policy folder or a training run's. `unchecked` lets in passes from outside the catalogue."""
    folder = find_policy(folder)
    spec = read_versioned(folder / SPEC_FILE, PolicySpec, "policy", POLICY_VERSION)
    if not spec.weights.isprintable() or Path(spec.weights).name != spec.weights:
        raise InputError(f"the policy in {folder} names weights outside its folder")
    arrays = _read_arrays(folder / spec.weights)
    mean, deviation = np.array(spec.mean, np.float32), np.array(spec.deviation, np.float32)
    width = len(spec.features)
    try:
        actor = _layers(arrays, "actor", width, len(spec.actions))
        hidden = len(actor[-1][0])
        if not (spec.lstm_units >= 0 and 1 <= spec.repeats <= MAX_REPEATS):
            raise InputError(f"its lstm_units must be 0 or more, and its repeats from 1 to {MAX_REPEATS}")
        policy = Policy(
            features=spec.features,
            action_names=spec.actions,
            mean=mean,
            deviation=deviation,
            actor=actor,
            critic=_layers(arrays, "critic", width, 1),
            inliner=_layers(arrays, "inliner", len(_OVERRIDE_FEATURES), 1) if spec.inlining_features else (),
            objective=spec.objective,
            training=spec.training,
            defaults=spec.habits,
            unchecked=unchecked,
            lstm=_lstm(arrays, hidden, spec.lstm_units) if spec.lstm_units else (),
            repeater=_layers(arrays, "repeater", hidden, spec.repeats) if spec.repeats > 1 else (),
        )
        if spec.features != observation_names(policy.actions) or spec.inlining_features not in ((), _OVERRIDE_FEATURES):
            raise InputError("its features are not those that this passopt computes")
        if not (len(mean) == len(deviation) == width and np.isfinite(mean).all() and (deviation > 0).all()):
            raise InputError("its normalisation does not fit its features")
    except InputError as error:
        raise InputError(f"cannot use the policy in {folder}: {error}") from error
    return policy
