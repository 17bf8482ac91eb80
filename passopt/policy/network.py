"""The policy in NumPy: a folder of weights and a spec. Inference and rollout workers act with it.

An advisor is a policy too: its objective is its name, and its actions are `ADVICE`. A policy holds its own.
"""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from passopt.errors import InputError, LimitError, PassoptError
from passopt.policy.actions import ActionSet
from passopt.policy.advice import ADVICE, ADVISOR_FEATURES, LEAVE, TAKE, TRY
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.episode import observation_names
from passopt.policy.objectives import ADVISED
from passopt.storage import attempting, read_bytes, read_versioned, write_atomically, write_json

POLICY_VERSION = 3  # a policy is written in the oldest version that can hold it
SPEC_FILE = "policy.json"
NETWORKS = ("actor", "critic", "lstm", "repeater")
RUN_POLICIES = ("best", "policy")  # folders of a training run, in order of preference
OBSERVATION_CLIP = 5.0
REWARD_SCALE = 100.0  # the critic predicts gains in percent
MAX_WEIGHT_BYTES = 256 << 20
MAX_REPEATS = 16
_NEVER = -1e4  # a logit
_UNCLIPPED = 1024  # as a deviation, it keeps every feature within the clip, and rounds nothing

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


class AdvisorSpec(Struct, frozen=True, kw_only=True):
    """One advisor of a policy. The fields are stored keys."""

    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    training: dict[str, Any] = {}  # how it was made, for people to read


class PolicySpec(Struct, frozen=True, kw_only=True):
    """The contents of policy.json. The fields are stored keys."""

    version: int = 1
    objective: str = "size"
    weights: str = "weights.npz"
    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    actions: tuple[str, ...]
    inlining_features: tuple[str, ...] = ()  # of the network that versions 1 and 2 had for the inlining advisor
    advisors: dict[str, AdvisorSpec] = {}
    habits: ProjectDefaults | None = None  # the stored name of the per-project defaults
    lstm_units: int = 0
    repeats: int = 1
    gain_threshold: float | None = None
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
    objective: str = "size"
    training: Mapping[str, Any] | None = None
    unchecked: bool = False
    defaults: ProjectDefaults | None = None  # of the project that it was adapted to
    lstm: Layers = ()  # the gates, and a layer that adds the LSTM's output to the actor's last hidden layer
    repeater: Layers = ()  # that hidden layer to a logit for each number of times to take the action
    advisors: Mapping[str, "Policy"] = field(default_factory=dict)  # a policy's own, by name
    gain_threshold: float | None = None  # the predicted gain, as a fraction, above which an untimed edit is worth it

    @property
    def is_advisor(self) -> bool:
        return self.objective in ADVISOR_FEATURES

    def advisor(self, name: str) -> "Policy | None":
        """Return this policy's own advisor of that name, or else the shipped policy's, if that has one."""
        return self.advisors.get(name) or _shipped_advisors(ADVISED[name]).get(name)

    def with_advisors(self, *advisors: "Policy") -> "Policy":
        """Return this policy with `advisors` in the place of those that have their names."""
        return replace(self, advisors={**self.advisors, **{advisor.objective: advisor for advisor in advisors}})

    @cached_property
    def _columns(self) -> list[int]:
        return [ADVISOR_FEATURES[self.objective].index(name) for name in self.features]

    def own_features(self, observations: Floats) -> Floats:
        """Return the columns that this advisor reads, from observations that have all its `ADVISOR_FEATURES`."""
        return observations[..., self._columns]

    def advise(self, observations: Floats) -> Floats:
        """Return this advisor's logits of `ADVICE`, for observations that have all its `ADVISOR_FEATURES`."""
        return forward(self.actor, self.normalise(self.own_features(observations)))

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
        advisors, of_advisors = stored_advisors(self)
        arrays: dict[str, Any] = _named_arrays(self) | of_advisors
        version = 3 if advisors or self.is_advisor else 2 if self.lstm or self.repeater or self.defaults else 1
        packed = io.BytesIO()
        np.savez_compressed(packed, **arrays)
        name = f"weights-{hashlib.sha256(packed.getvalue()).hexdigest()[:12]}.npz"
        spec = PolicySpec(
            version=version,
            habits=self.defaults,
            objective=self.objective,
            weights=name,
            features=self.features,
            mean=tuple(self.mean.tolist()),
            deviation=tuple(self.deviation.tolist()),
            actions=self.action_names,
            advisors=advisors,
            lstm_units=self.lstm_units,
            repeats=self.repeats,
            gain_threshold=self.gain_threshold,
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


def _named_arrays(policy: Policy, prefix: str = "") -> dict[str, Floats]:
    return {
        f"{prefix}{network}_{index}_{part}": array
        for network in NETWORKS
        for index, layer in enumerate(getattr(policy, network))
        for part, array in zip(("kernel", "bias"), layer, strict=True)
    }


def stored_advisors(policy: Policy) -> tuple[dict[str, AdvisorSpec], dict[str, Floats]]:
    """Return the specs and the arrays from which `read_advisors` makes the policy's own advisors again."""
    specs, arrays = {}, dict[str, Floats]()
    for name, advisor in sorted(policy.advisors.items()):
        if not (policy.objective == ADVISED.get(name) and advisor.objective == name):
            raise InputError(
                f"a policy for {advisor.objective} cannot be the {name} advisor of one for {policy.objective}"
            )
        mean, deviation = tuple(advisor.mean.tolist()), tuple(advisor.deviation.tolist())
        training = dict(advisor.training or {})
        specs[name] = AdvisorSpec(features=advisor.features, mean=mean, deviation=deviation, training=training)
        arrays |= _named_arrays(advisor, f"{name}_advisor_")
    return specs, arrays


def read_advisors(specs: Mapping[str, AdvisorSpec], arrays: Mapping[str, Floats]) -> dict[str, Policy]:
    """Return the advisors that `stored_advisors` stored, or raise InputError."""
    advisors = {}
    for name, spec in specs.items():
        if name not in ADVISOR_FEATURES:
            raise InputError(f"it has an advisor {name[:40]!r}, which this passopt does not know")
        mean, deviation = np.array(spec.mean, np.float32), np.array(spec.deviation, np.float32)
        actor = _layers(arrays, f"{name}_advisor_actor", len(spec.features), len(ADVICE))
        critic = _layers(arrays, f"{name}_advisor_critic", len(spec.features), 1)
        advisors[name] = Policy(spec.features, ADVICE, mean, deviation, actor, critic, name, spec.training)
        check_inputs(advisors[name])
    return advisors


def inlining_advisor(ranker: Layers, features: tuple[str, ...]) -> Policy:
    """Return the advisor whose logit of a try is the one output of `ranker`, and which takes nothing unmeasured."""
    *hidden, (kernel, bias) = ranker
    columns, offsets = np.zeros((1, len(ADVICE)), np.float32), np.zeros(len(ADVICE), np.float32)
    columns[0, TRY], offsets[[LEAVE, TRY, TAKE]] = 1, (0, bias[0], _NEVER)
    (kernel, bias), *rest = (*hidden, (kernel @ columns, offsets))
    zeros = np.zeros(len(features), np.float32)
    actor, critic = [(kernel * _UNCLIPPED, bias), *rest], [(zeros[:, None], zeros[:1])]
    advisor = Policy(features, ADVICE, zeros, zeros + _UNCLIPPED, actor, critic, "inlining")
    check_inputs(advisor)
    return advisor


def check_inputs(policy: Policy) -> None:
    """Raise InputError unless this passopt computes the policy's features, and its normalisation fits them."""
    if not policy.is_advisor:
        if policy.features != observation_names(policy.actions):
            raise InputError("its features are not those that this passopt computes")
    elif unknown := set(policy.features).difference(ADVISOR_FEATURES[policy.objective]):
        raise InputError(
            f"its {policy.objective} advisor reads {min(unknown)[:40]!r}, which this passopt does not compute"
        )
    elif policy.action_names != ADVICE or policy.lstm or policy.repeater:
        raise InputError(f"an advisor only chooses among {', '.join(ADVICE)}")
    mean, deviation = policy.mean, policy.deviation
    if not (len(mean) == len(deviation) == len(policy.features) and np.isfinite(mean).all() and (deviation > 0).all()):
        raise InputError("its normalisation does not fit its features")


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


def read_policy(folder: Path | None = None, unchecked: bool = False) -> Policy:
    """Read and check a policy folder or a training run's. `unchecked` lets in passes from outside the catalogue."""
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
        advisors = read_advisors(spec.advisors, arrays)
        if ranked := spec.inlining_features:
            advisors["inlining"] = inlining_advisor(_layers(arrays, "inliner", len(ranked), 1), ranked)
        policy = Policy(
            features=spec.features,
            action_names=spec.actions,
            mean=mean,
            deviation=deviation,
            actor=actor,
            critic=_layers(arrays, "critic", width, 1),
            advisors=advisors,
            objective=spec.objective,
            training=spec.training,
            gain_threshold=spec.gain_threshold,
            defaults=spec.habits,
            unchecked=unchecked,
            lstm=_lstm(arrays, hidden, spec.lstm_units) if spec.lstm_units else (),
            repeater=_layers(arrays, "repeater", hidden, spec.repeats) if spec.repeats > 1 else (),
        )
        check_inputs(policy)
    except InputError as error:
        raise InputError(f"cannot use the policy in {folder}: {error}") from error
    return policy


def load_policy(folder: Path | None = None, unchecked: bool = False) -> Policy:
    """Return the policy that a search takes from `folder`. For an advisor, it is the shipped one with that advisor."""
    policy = read_policy(folder, unchecked)
    return read_policy(shipped_policy(ADVISED[policy.objective])).with_advisors(policy) if policy.is_advisor else policy


@cache
def _shipped_advisors(objective: str) -> Mapping[str, Policy]:
    return read_policy(shipped_policy(objective)).advisors
