"""Where a run starts: at its checkpoint, at a trained policy, or at fresh weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from passopt.actions import ActionSet, default_actions
from passopt.errors import InputError
from passopt.policy import Policy, load_policy
from ppo.checkpoint import Checkpoint, Origin, Progress
from ppo.config import FINE_TUNING, Config, with_settings
from ppo.console import say
from ppo.first_policy import fresh_policy, grown
from ppo.servers import Servers

SHIPPED, FRESH = "shipped", "none"
_LAYERS = ("first_layer", "second_layer")


def resumed(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """A run keeps its settings, but for those given again."""
    for name in (*_LAYERS, "pipelines"):
        if settings.get(name, stored := getattr(checkpoint.config, name)) != stored:
            raise InputError(f"this run has {name} = {stored}, which cannot change: train in another folder")
    return replace(checkpoint, config=with_settings(checkpoint.config, settings))


def _with_pipelines(actions: ActionSet, config: Config, unchecked: bool) -> ActionSet:
    if config.pipelines and not unchecked:
        raise InputError("nobody has checked that your own pipelines keep a program's meaning: give --unchecked-passes")
    return actions.with_pipelines(config.pipelines) if config.pipelines else actions


def _layers_of(policy: Policy) -> dict[str, int]:
    return dict(zip(_LAYERS, [*(len(bias) for _, bias in policy.actor[:-1]), 0], strict=False))


def begun(init: str | None, settings: Mapping[str, Any], servers: Servers, unchecked: bool) -> Checkpoint:
    """A new run. `init` is a policy's folder, `shipped` or `none`; without it, users' own code starts from shipped."""
    name = init or (SHIPPED if servers.corpus else FRESH)
    if name != FRESH:
        policy = load_policy(None if name == SHIPPED else Path(name), unchecked)
        layers = _layers_of(policy)
        if all(settings.get(key, size) == size for key, size in layers.items()):
            config = with_settings(FINE_TUNING, {**layers, **settings})
            origin = Origin(Path(name).resolve().name, dict(policy.training or {}))
            policy = grown(policy, _with_pipelines(policy.actions, config, unchecked))
            return Checkpoint(config, policy, origin, Progress(), {})
        if init:
            sizes = " and ".join(map(str, layers.values()))
            raise InputError(f"the policy {name} has layers of {sizes} units: for other sizes, give --init none")
        say("the shipped policy has other layer sizes, so training starts from fresh weights")
    config = with_settings(Config(), settings)
    actions = ActionSet(servers.action_names(), unchecked) if servers.addresses else default_actions()
    policy = fresh_policy(_with_pipelines(actions, config, unchecked), config.hidden_layers, config.seed)
    return Checkpoint(config, policy, None, Progress(), {})
