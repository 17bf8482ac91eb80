"""What an advisor is asked, what it can answer, and what each answer earns.

An advisor looks at one candidate change. PPO trains it with a fixed bonus for entropy, under which the best logits are
the expected rewards over that bonus. So the search can read from them what a try should save: bytes, or time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.policy.file_choices import FILE_FEATURE_NAMES
from passopt.policy.overrides import OVERRIDE_FEATURE_NAMES
from passopt.policy.unit_choices import UNIT_FEATURE_NAMES
from passopt.policy.variants import VARIANT_FEATURE_NAMES

# Leave the candidate; measure it, and keep it if it is smaller; or keep it unmeasured.
ADVICE = ("leave", "try", "take")
LEAVE, TRY, TAKE = range(len(ADVICE))

# The names of each advisor's inputs, in the order of an observation.
ADVISOR_FEATURES: dict[str, tuple[str, ...]] = {
    "function": VARIANT_FEATURE_NAMES,
    "inlining": OVERRIDE_FEATURE_NAMES,
    "unit": UNIT_FEATURE_NAMES,
    "file": FILE_FEATURE_NAMES,
}

SETBACK = 0.03  # of a function's size: about what it loses when the checks send it back to the compiler's way

_ENTROPY_WEIGHT = 0.1
_PRICE = 0.15  # of a try. It steers training away from hopeless ones, and the search sets a price of its own
_LARGEST_REWARD = 3.0  # a freak must not decide what is learned


@dataclass(frozen=True)
class Question:
    """Candidate changes to put before one advisor. Only a policy calls `observe`, which may cost some work."""

    advisor: str
    observe: Callable[[], NDArray[np.float32]]
    scale: float  # the bytes that earn a reward of 1
    usual: Sequence[float]  # the bytes that a try of each saves on average, by its kind alone


class Advice(NamedTuple):
    """The bytes that each candidate is expected to save."""

    if_tried: NDArray[np.float64]
    if_taken: NDArray[np.float64]  # unmeasured, so it may be negative


def reward(advice: int, saved: float, scale: float) -> float:
    """Return what `advice` earns on a candidate that would save these bytes."""
    bounded = min(_LARGEST_REWARD, max(-_LARGEST_REWARD, saved / scale))
    return (0.0, max(0.0, bounded) - _PRICE, bounded)[advice]


def advice_from(logits: NDArray[np.float32], scale: float) -> Advice:
    """Return the savings that an advisor's logits stand for. A try never loses, so its order holds near zero too."""
    tried, taken = _ENTROPY_WEIGHT * (logits[:, [TRY, TAKE]] - logits[:, [LEAVE]]).astype(float).T
    return Advice(scale * 0.02 * np.logaddexp(0, (tried + _PRICE) / 0.02), scale * taken)


def only_tried(savings: Sequence[float]) -> Advice:
    """Return the advice of one who takes nothing unmeasured."""
    return Advice(np.array(savings, float), np.zeros(len(savings)))
