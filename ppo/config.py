"""The hyperparameters. Each is declared here once: flags, TOML keys and the manual's table follow from this."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from passopt.errors import InputError
from passopt.policy.objectives import ADVISED
from passopt.storage import read_bytes, read_toml

MAX_CONFIG_BYTES = 1 << 20
ALGORITHMS = ("ppo", "a2c", "a3c", "impala", "dqn", "apex")
ADVISORS = tuple(ADVISED)
Q_LEARNERS = ("dqn", "apex")
OPTIONS = ("lstm_units", "repeats", "curiosity")  # of the other learners
# What `passopt bench learners` compares: each learner, and PPO with each option.
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"algorithm": name} for name in ALGORITHMS},
    "ppo+lstm": {"lstm_units": 64},
    "ppo+repeats": {"repeats": 3},
    "ppo+curiosity": {"curiosity": 0.05},
}


def _about(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


class Config(Struct, frozen=True, kw_only=True):
    """A run's hyperparameters."""

    algorithm: Annotated[str, _about("the learner", pattern=rf"^({'|'.join(ALGORITHMS)})\Z")] = "ppo"
    steps: Annotated[int, _about("environment steps in all, resumed ones included", ge=1, le=10**12)] = 24_000
    workers: Annotated[int, _about("rollout threads; 0 is two for each core", ge=0, le=512)] = 0
    seed: Annotated[int, _about("of the first weights, the functions drawn and the actions", ge=0, le=2**32 - 1)] = 0
    episode_length: Annotated[int, _about("tries for each function or program", ge=1, le=256)] = 8
    first_layer: Annotated[int, _about("units in each network's first hidden layer", ge=1, le=4096)] = 256
    second_layer: Annotated[int, _about("units in the second hidden layer; 0 leaves it out", ge=0, le=4096)] = 128
    actor_learning_rate: Annotated[float, _about("the actor's rate before decay", gt=0, le=1)] = 4e-4
    critic_learning_rate: Annotated[float, _about("the critic's rate before decay", gt=0, le=1)] = 5e-4
    decay_factor: Annotated[float, _about("multiplies both rates once in each period; not a2c", gt=0, le=1)] = 0.8
    decay_period: Annotated[int, _about("updates between decays", ge=1, le=10**9)] = 50
    critic_warmup: Annotated[int, _about("first updates, in which only the critic learns", ge=0, le=10**9)] = 0
    gamma: Annotated[float, _about("discount for each step", ge=0, le=1)] = 0.9
    gae_lambda: Annotated[float, _about("ppo: weight of longer returns in the advantage", ge=0, le=1)] = 0.95
    gain_limit: Annotated[float, _about("an episode's gain or loss past this earns no more reward", gt=0, le=1)] = 0.1
    clip: Annotated[float, _about("how far PPO's ratio may move from 1 and still pay", gt=0, le=1)] = 0.2
    entropy_weight: Annotated[float, _about("bonus for keeping many actions likely", ge=0, le=10)] = 0.01
    kl_limit: Annotated[float, _about("ppo: an update ends once an epoch's mean KL is past this", gt=0, le=100)] = 0.05
    gradient_limit: Annotated[float, _about("largest norm of each network's gradient", gt=0, le=1000)] = 0.5
    weight_decay: Annotated[float, _about("shrinks weights at each gradient, times the rate", ge=0, le=100)] = 0.0
    epochs: Annotated[int, _about("ppo: passes over the batch in each update", ge=1, le=100)] = 3
    batch_size: Annotated[int, _about("steps in each update, rounded up to whole episodes", ge=1, le=65536)] = 96
    minibatch_size: Annotated[int, _about("ppo, dqn, apex: most steps in one gradient", ge=1, le=65536)] = 64
    drop_share: Annotated[float, _about("ppo: share of a batch left out, the advantages nearest 0", ge=0, lt=1)] = 0.0
    checkpoint_period: Annotated[int, _about("updates between checkpoints", ge=1, le=10**9)] = 50
    evaluation_functions: Annotated[int, _about("development episodes in an evaluation", ge=1, le=100_000)] = 128
    lstm_units: Annotated[int, _about("units of an LSTM in the actor; 0 leaves it out", ge=0, le=1024)] = 0
    repeats: Annotated[int, _about("most times in a row that the actor may choose to take an action", ge=1, le=16)] = 1
    curiosity: Annotated[float, _about("bonus for a novel state, in percent of gain; 0 is none", ge=0, le=100)] = 0.0
    return_steps: Annotated[int, _about("a2c, a3c, dqn, apex: rewards in an n-step return", ge=1, le=256)] = 3
    environments: Annotated[int, _about("a2c: episodes that share a forward pass, within one batch", ge=1, le=256)] = 8
    first_epsilon: Annotated[float, _about("share of random actions: dqn's first, apex's highest", ge=0, le=1)] = 1.0
    last_epsilon: Annotated[float, _about("share of random actions: dqn's last, apex's lowest", ge=0, le=1)] = 0.1
    exploration_share: Annotated[float, _about("dqn: share of the run over which epsilon falls", gt=0, le=1)] = 0.5
    target_period: Annotated[int, _about("dqn, apex: updates between copies to the target", ge=1, le=10**9)] = 10
    replay_size: Annotated[int, _about("dqn, apex, advisors: steps kept for replay", ge=1, le=10**6)] = 50_000
    replay_ratio: Annotated[float, _about("dqn, apex, advisors: steps replayed per new one", gt=0, le=1000)] = 8.0
    priority_exponent: Annotated[float, _about("dqn, apex: 0 replays all alike, 1 by error", ge=0, le=1)] = 0.6
    importance_exponent: Annotated[float, _about("dqn, apex: 1 undoes all bias of priorities", ge=0, le=1)] = 0.4
    pipelines: Annotated[
        tuple[str, ...], _about("your own pass pipelines, as extra actions; needs --unchecked-passes", max_length=100)
    ] = ()

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return tuple(size for size in (self.first_layer, self.second_layer) if size)

    @property
    def options(self) -> list[str]:
        """The names of those OPTIONS that are on."""
        return [name for name in OPTIONS if getattr(self, name) != getattr(Config(), name)]


def _batches(steps: int, **others: Any) -> dict[str, Any]:
    """Return defaults for smaller batches, with decays and checkpoints as many steps apart as PPO's."""
    period = Config().decay_period * Config().batch_size // steps
    return {"batch_size": steps, "decay_period": period, "checkpoint_period": period, **others}


# Defaults that take the place of Config's, where they apply. Later ones win.
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "for a2c": _batches(64, actor_learning_rate=2e-3, critic_learning_rate=2e-3),
    "for a3c": _batches(8),
    "for impala": _batches(32, actor_learning_rate=1e-3),
    "for dqn": _batches(32),
    "for apex": _batches(32),
    # A step builds and runs a whole program, and each of its functions gives a sample.
    "for speed": {
        **{"steps": 400, "first_layer": 64, "second_layer": 0, "batch_size": 16, "actor_learning_rate": 2e-3},
        **{"decay_period": 10, "checkpoint_period": 10, "gain_limit": 0.25, "evaluation_functions": 6},
    },
    # A sample costs a compile, and most rewards are 0, so each is learned from several times.
    "for advisors": {
        **{"steps": 100_000, "first_layer": 128, "second_layer": 64, "batch_size": 1000, "minibatch_size": 256},
        **{"epochs": 2, "replay_ratio": 4.0, "replay_size": 100_000, "entropy_weight": 0.1, "weight_decay": 1.0},
        **{"actor_learning_rate": 1e-3, "decay_period": 10, "checkpoint_period": 10, "evaluation_functions": 12},
    },
    # A sample costs a build and a run, and there are few programs to learn from.
    "for file": {
        **{"steps": 4000, "first_layer": 32, "second_layer": 0, "batch_size": 36, "minibatch_size": 128},
        **{"replay_ratio": 30.0, "actor_learning_rate": 2e-3, "decay_period": 20, "checkpoint_period": 25},
        "evaluation_functions": 6,
    },
    # A trained actor has much to lose, and its critic has not seen this corpus.
    "from a policy": {"actor_learning_rate": 5e-5, "critic_warmup": 5, "first_epsilon": 0.2},
}


@dataclass(frozen=True)
class Setting:
    """One field of `Config`, with its limits."""

    name: str
    kind: Any
    limits: Meta

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def default(self) -> str:
        usual = getattr(Config(), self.name)
        others = [f"{each[self.name]} {case}" for case, each in _OTHER_DEFAULTS.items() if self.name in each]
        return "none" if usual == () else "; ".join((str(usual), *others))

    @property
    def range(self) -> str:
        limits = self.limits
        if limits.pattern:
            return f"one of {', '.join(ALGORITHMS)}"
        if limits.max_length:
            return f"a list of up to {limits.max_length} strings"
        low = f"from {limits.ge}" if limits.gt is None else f"above {limits.gt}"
        high = f"up to {limits.le}" if limits.lt is None else f"to below {limits.lt}"
        return f"{'a whole number' if self.kind is int else 'a number'} {low} {high}"

    def check(self, value: object) -> Any:
        """Return `value` as this setting's type, or raise ValueError with what it should have been."""
        try:
            folded = value.lower() if isinstance(value, str) else value
            return msgspec.convert(folded, Annotated[self.kind, self.limits], strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"must be {self.range}, not {value!r:.60}") from error


SETTINGS = {field.name: Setting(field.name, *get_args(field.type)) for field in msgspec.structs.fields(Config)}


def read_settings(path: Path) -> dict[str, Any]:
    """Return the checked settings of a TOML file. A key may be spelt as its flag is."""
    read_bytes(path, MAX_CONFIG_BYTES)
    settings: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        name = key.lower().replace("-", "_")
        if name not in SETTINGS:
            nearest = difflib.get_close_matches(name, SETTINGS, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else "`passopt train --help` lists them"
            raise InputError(f"{path}: {key!r:.60} is not a setting: {hint}")
        if name in settings:
            raise InputError(f"{path} sets {name} twice")
        try:
            settings[name] = SETTINGS[name].check(value)
        except ValueError as error:
            raise InputError(f"{path}: {key} {error}") from error
    return settings


def new_config(settings: Mapping[str, Any], objective: str = "size", from_a_policy: bool = False) -> Config:
    """Return the defaults for this learner, objective and start, with `settings` in their place where given."""
    purposes = (settings.get("algorithm"), "advisors" * (objective in ADVISORS), objective)
    cases = (*(f"for {purpose}" for purpose in purposes), "from a policy" * from_a_policy)
    defaults = {name: value for case in cases for name, value in _OTHER_DEFAULTS.get(case, {}).items()}
    return Config(**{**defaults, **settings})
