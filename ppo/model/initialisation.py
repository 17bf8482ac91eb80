"""The policy that a run starts with: fresh weights, or a trained policy grown for more actions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from passopt.policy.actions import ActionSet
from passopt.policy.advice import ADVICE, ADVISOR_FEATURES
from passopt.policy.episode import observation_names
from passopt.policy.network import Floats, Layers, Policy

# Many features are rarely non-zero. Their measured deviation would make the rare value far too large.
DEVIATION_FLOOR = 0.2


def _orthogonal(inputs: int, outputs: int, rng: np.random.Generator) -> Floats:
    basis, triangle = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    basis *= np.sign(np.diag(triangle))
    return np.ascontiguousarray(basis if inputs >= outputs else basis.T, np.float32)


def fresh_layers(sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    """Return orthogonal hidden layers under a last layer of zeros, so that the output is 0 whatever the input."""
    kernels = [np.float32(2**0.5) * _orthogonal(inputs, outputs, rng) for inputs, outputs in pairwise(sizes[:-1])]
    kernels.append(np.zeros(sizes[-2:], np.float32))
    return [(kernel, np.zeros(kernel.shape[1], np.float32)) for kernel in kernels]


def fresh_policy(actions: ActionSet, hidden_layers: Sequence[int], seed: int) -> Policy:
    """Return a policy that acts uniformly, so that its first episodes stay on-policy when its normalisation is set."""
    return replace(
        _uniform(observation_names(actions), actions.names, hidden_layers, seed), unchecked=actions.unchecked
    )


def fresh_advisor(name: str, hidden_layers: Sequence[int], seed: int) -> Policy:
    """Return an advisor that reads all its features, and answers uniformly."""
    return replace(_uniform(ADVISOR_FEATURES[name], ADVICE, hidden_layers, seed), objective=name)


def _uniform(features: tuple[str, ...], actions: tuple[str, ...], hidden_layers: Sequence[int], seed: int) -> Policy:
    rng = np.random.default_rng(seed)
    return Policy(
        features=features,
        action_names=actions,
        mean=np.zeros(len(features), np.float32),
        deviation=np.ones(len(features), np.float32),
        actor=fresh_layers((len(features), *hidden_layers, len(actions)), rng),
        critic=fresh_layers((len(features), *hidden_layers, 1), rng),
    )


def with_options(policy: Policy, lstm_units: int, repeats: int, seed: int) -> Policy:
    """Return `policy` with the LSTM and the repetition head that it lacks. It scores actions as before."""
    last_kernel, rng = policy.actor[-1][0], np.random.default_rng((seed, 2))
    width = len(last_kernel)
    if lstm_units and not policy.lstm:
        kernel = np.vstack((_orthogonal(width, 4 * lstm_units, rng), _orthogonal(lstm_units, 4 * lstm_units, rng)))
        bias = np.repeat(np.array([0, 1, 0, 0], np.float32), lstm_units)  # the forget gate starts open
        # Zeros, unless the next layer is: two layers of zeros would hold up each other's gradients.
        output = _orthogonal(lstm_units, width, rng) * np.float32(not last_kernel.any())
        policy = replace(policy, lstm=[(kernel, bias), (output, np.zeros(width, np.float32))])
    if repeats > 1 and not policy.repeater:
        policy = replace(policy, repeater=fresh_layers((width, repeats), rng))
    return policy


def normalised_for(policy: Policy, observations: Floats) -> Policy:
    deviation = np.maximum(observations.std(axis=0), np.float32(DEVIATION_FLOOR))
    return replace(policy, mean=observations.mean(axis=0), deviation=deviation)


def _by_name(rows: Floats, old: Sequence[str], new: Sequence[str], filler: Floats | float) -> Floats:
    known = dict(zip(old, rows, strict=True))
    return np.array([known.get(name, np.broadcast_to(filler, rows.shape[1:])) for name in new], np.float32)


def grown(policy: Policy, actions: ActionSet) -> Policy:
    """Return `policy` for more actions. New features are ignored at first, and a new action scores the average."""
    features = observation_names(actions)

    def widened(layers: Layers) -> Layers:
        (kernel, bias), *rest = layers
        return [(_by_name(kernel, policy.features, features, 0), bias), *rest]

    *hidden, (kernel, bias) = widened(policy.actor)
    kernel = _by_name(kernel.T, policy.action_names, actions.names, kernel.mean(axis=1)).T
    return replace(
        policy,
        features=features,
        action_names=actions.names,
        mean=_by_name(policy.mean, policy.features, features, 0),
        deviation=_by_name(policy.deviation, policy.features, features, 1),
        actor=[*hidden, (kernel, _by_name(bias, policy.action_names, actions.names, float(bias.mean())))],
        critic=widened(policy.critic),
        unchecked=actions.unchecked,
    )
