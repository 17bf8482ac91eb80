"""Where a run starts: at its checkpoint, at a trained policy, or at fresh weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from passopt.errors import InputError
from passopt.policy.actions import ActionSet, default_actions
from passopt.policy.network import Policy, load_policy, shipped_policy
from ppo.checkpoint import Checkpoint, Origin, Progress
from ppo.config import Q_LEARNERS, Config, new_config, with_settings
from ppo.console import say
from ppo.first_policy import fresh_policy, grown, with_options
from ppo.servers import Servers

SHIPPED, FRESH = "shipped", "none"
_LAYERS = ("first_layer", "second_layer")
_FIXED = (*_LAYERS, "pipelines", "algorithm", "lstm_units", "repeats")


def check_objective(policy: Policy, objective: str | None, holder: str) -> None:
    if objective not in (None, policy.objective):
        raise InputError(f"{holder} is for {policy.objective}, not {objective}: give --objective {policy.objective}")


def _checked(config: Config) -> Config:
    if config.algorithm in Q_LEARNERS and config.options:
        raise InputError(f"{config.options[0]} is for the actor-critic learners, and {config.algorithm} is not one")
    return config


def resumed(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """A run keeps its settings, but for those given again."""
    for name in _FIXED:
        if settings.get(name, stored := getattr(checkpoint.config, name)) != stored:
            raise InputError(f"this run has {name} = {stored}, which cannot change: train in another folder")
    return replace(checkpoint, config=_checked(with_settings(checkpoint.config, settings)))


def _with_pipelines(actions: ActionSet, config: Config, unchecked: bool) -> ActionSet:
    if config.pipelines and not unchecked:
        raise InputError("nobody has checked that your own pipelines keep a program's meaning: give --unchecked-passes")
    return actions.with_pipelines(config.pipelines) if config.pipelines else actions


def _shape_of(policy: Policy) -> dict[str, int]:
    """The settings that a policy fixes. An LSTM or a repetition head can be added to one that has none."""
    shape = dict(zip(_LAYERS, [*(len(bias) for _, bias in policy.actor[:-1]), 0], strict=False))
    shape |= {"lstm_units": policy.lstm_units} if policy.lstm else {}
    return shape | ({"repeats": policy.repeats} if policy.repeater else {})


def _first_checkpoint(config: Config, policy: Policy, origin: Origin | None) -> Checkpoint:
    policy = with_options(policy, config.lstm_units, config.repeats, config.seed)
    return Checkpoint(_checked(config), policy, origin, Progress(), {})


def begun(init: str | None, settings: Mapping[str, Any], servers: Servers, unchecked: bool) -> Checkpoint:
    """A new run. `init` is a policy's folder, `shipped` or `none`; without it, users' own code starts from shipped."""
    objective, name = servers.objective, init or (SHIPPED if servers.corpus or servers.workloads else FRESH)
    if name != FRESH:
        policy = load_policy(shipped_policy(objective) if name == SHIPPED else Path(name), unchecked)
        check_objective(policy, objective, f"the policy {name}")
        shape = _shape_of(policy)
        if all(settings.get(key, size) == size for key, size in shape.items()):
            config = new_config({**shape, **settings}, objective, from_a_policy=True)
            origin = Origin(Path(name).resolve().name, dict(policy.training or {}))
            return _first_checkpoint(config, grown(policy, _with_pipelines(policy.actions, config, unchecked)), origin)
        if init:
            sizes = ", ".join(f"{key} = {size}" for key, size in shape.items())
            raise InputError(f"the policy {name} has {sizes}: for other sizes, give --init none")
        say("the shipped policy has other layer sizes, so training starts from fresh weights")
    config = new_config(settings, objective)
    actions = ActionSet(servers.action_names(), unchecked) if servers.addresses else default_actions(objective)
    policy = fresh_policy(_with_pipelines(actions, config, unchecked), config.hidden_layers, config.seed)
    return _first_checkpoint(config, replace(policy, objective=objective), None)
