"""The two jobs of `passopt train`: begin or resume a run and train it, or evaluate a stored policy."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from passopt.driver.policies import SHIPPED
from passopt.errors import InputError
from passopt.policy.actions import ActionSet, default_actions
from passopt.policy.network import Policy, find_policy, load_policy, read_policy, shipped_policy
from passopt.policy.objectives import ADVISED, served_objective
from ppo.checkpoint import Checkpoint, Logdir, Origin, RunProgress, RunSources
from ppo.config import ADVISORS, Q_LEARNERS, Config, new_config
from ppo.console import TROUBLE, say
from ppo.evaluation import Evaluation
from ppo.model.initialisation import fresh_advisor, fresh_policy, grown, with_options
from ppo.servers.sources import Servers
from ppo.servers.spot_checks import Rollback, RollbackNeeded

FRESH = "none"
_LAYERS = ("first_layer", "second_layer")
_FIXED = (*_LAYERS, "pipelines", "algorithm", "lstm_units", "repeats")


def _check_objective(policy: Policy, objective: str | None, holder: str) -> None:
    if objective not in (None, policy.objective):
        flag = "--advisor" if policy.is_advisor else "--objective"
        raise InputError(f"{holder} is for {policy.objective}, not {objective}: give {flag} {policy.objective}")


def _checked(config: Config, policy: Policy) -> Config:
    if policy.is_advisor and (config.algorithm != "ppo" or config.options or config.pipelines):
        raise InputError(
            "an advisor is trained by plain PPO, with no other learner, LSTM, repeats, curiosity or pipelines"
        )
    if policy.is_advisor and not config.entropy_weight:
        raise InputError("an advisor's logits are its rewards over entropy_weight, so that cannot be 0")
    if config.algorithm in Q_LEARNERS and config.options:
        raise InputError(f"{config.options[0]} is for the actor-critic learners, and {config.algorithm} is not one")
    return config


def resumed_run(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """Return `checkpoint` with the `settings` that were given again. It keeps its others."""
    for name in _FIXED:
        if settings.get(name, stored := getattr(checkpoint.config, name)) != stored:
            raise InputError(f"this run has {name} = {stored}, which cannot change: train in another folder")
    return replace(checkpoint, config=_checked(structs.replace(checkpoint.config, **settings), checkpoint.policy))


def _with_pipelines(actions: ActionSet, config: Config, unchecked: bool) -> ActionSet:
    if config.pipelines and not unchecked:
        raise InputError("nobody has checked that your own pipelines keep a program's meaning: give --unchecked-passes")
    return actions.with_pipelines(config.pipelines) if config.pipelines else actions


def _shape_of(policy: Policy) -> dict[str, int]:
    """Return the settings that a policy fixes. An LSTM or a repetition head can be added to one that has none."""
    shape = dict(zip(_LAYERS, [*(len(bias) for _, bias in policy.actor[:-1]), 0], strict=False))
    shape |= {"lstm_units": policy.lstm_units} if policy.lstm else {}
    return shape | ({"repeats": policy.repeats} if policy.repeater else {})


def _first_checkpoint(config: Config, policy: Policy, origin: Origin | None) -> Checkpoint:
    policy = with_options(policy, config.lstm_units, config.repeats, config.seed)
    return Checkpoint(_checked(config, policy), policy, origin, RunProgress(), {})


def _new_advisor_run(name: str, init: str | None, settings: Mapping[str, Any]) -> Checkpoint:
    """Return the first checkpoint of an advisor: with fresh weights, or with the advisor that `init` has."""
    if init is None or init == FRESH:
        config = new_config(settings, name)
        return _first_checkpoint(config, fresh_advisor(name, config.hidden_layers, config.seed), None)
    if not (advisor := load_policy(shipped_policy(ADVISED[name]) if init == SHIPPED else Path(init)).advisor(name)):
        raise InputError(f"the policy {init} has no {name} advisor")
    shape = _shape_of(advisor)
    if any(settings.get(key, size) != size for key, size in shape.items()):
        raise InputError(f"the {name} advisor of {init} has other layer sizes: for yours, give --init none")
    origin = Origin(Path(init).resolve().name, dict(advisor.training or {}))
    return _first_checkpoint(new_config({**shape, **settings}, name, from_a_policy=True), advisor, origin)


def new_run(init: str | None, settings: Mapping[str, Any], servers: Servers, unchecked: bool) -> Checkpoint:
    """Return a new run's first checkpoint.

    `init` is a policy's folder, `shipped` or `none`. Without it, a run on the user's own code starts from `shipped`.
    """
    if servers.objective in ADVISORS:
        return _new_advisor_run(servers.objective, init, settings)
    objective, name = servers.objective, init or (SHIPPED if servers.corpus or servers.workloads else FRESH)
    if name != FRESH:
        policy = load_policy(shipped_policy(objective) if name == SHIPPED else Path(name), unchecked)
        _check_objective(policy, objective, f"the policy {name}")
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


@dataclass(frozen=True)
class RunReport:
    """What `passopt train` prints. The fields are the keys of its JSON."""

    steps: int
    updates: int
    episodes: int
    learning_rate: float | None  # the actor's, after decay; None for a policy with no checkpoint
    gain: float  # of the best policy
    random_gain: float
    starting_gain: float | None  # of the policy that the run began with; None where that was not kept
    functions: int  # for speed, programs; for an advisor, episodes
    tries: int  # for each function; for an advisor, all that its training has measured
    failures: Mapping[str, int]
    policy: str
    objective: str
    algorithm: str | None  # None for a policy with no checkpoint


def _check_sources(servers: Servers, objective: str) -> None:
    if served_objective(objective) == "speed" and (servers.corpus or servers.target):
        raise InputError("--corpus and --target are for size: a run for speed takes --workloads, and runs them here")
    if served_objective(objective) != "speed" and (servers.workloads or servers.profiler or servers.noise):
        raise InputError("--workloads, --profiler and --noise are for a run with --objective speed")


def _with_sources(state: Checkpoint, servers: Servers) -> Checkpoint:
    """Return a resumed run with the sources of `servers`, which have those that it had stored."""
    if servers.addresses:
        return state
    built_in = not (servers.corpus or servers.workloads)
    if built_in and not state.sources:
        say("an earlier release began this run, and did not store its corpus: if it had one, give it again", TROUBLE)
    elif built_in and state.sources and state.sources.remote:
        own = "--workloads" if served_objective(state.policy.objective) == "speed" else "--corpus"
        raise InputError(f"this run has trained on the servers of --env: give --env again, or {own}")
    return state if servers.sources == RunSources() else replace(state, sources=servers.sources)


def _report(logdir: Logdir, state: Checkpoint | None, config: Config, evaluation: Evaluation, gain: float) -> RunReport:
    progress, start = state.progress if state else RunProgress(), logdir.start() if state else None
    return RunReport(
        steps=progress.steps,
        updates=progress.updates,
        episodes=progress.episodes,
        learning_rate=state.learning_rate if state else None,
        gain=gain,
        random_gain=evaluation.gain(None),
        starting_gain=evaluation.gain(start) if start else None,
        functions=evaluation.functions,
        tries=progress.tries if evaluation.objective in ADVISORS else config.episode_length,
        failures=progress.failures,
        policy=str(find_policy(logdir.path)),
        objective=evaluation.objective,
        algorithm=state.config.algorithm if state else None,
    )


def train(
    logdir: Logdir, servers: Servers, settings: Mapping[str, Any], init: str | None = None, objective: str | None = None
) -> RunReport:
    """Resume the run in `logdir`, or begin one. `settings` are the hyperparameters that the user gave.

    A stored run must be for `objective`, if there is one. A new run is for that of `servers`.
    """
    with logdir.locked():
        stored = logdir.checkpoint()
        if stored:
            _check_objective(stored.policy, objective, f"the run in {logdir.path}")
        _check_sources(servers, stored.policy.objective if stored else servers.objective)
        if stored:
            servers = servers.recalling(stored.sources)
            state = _with_sources(resumed_run(stored, settings), servers)
        else:
            state = replace(new_run(init, settings, servers, logdir.unchecked), sources=servers.sources)
        config, steps, episodes = state.config, state.progress.steps, servers.described(state.policy.objective)
        with servers.connected(state.policy, config.workers) as pool:
            workers = config.workers or pool.width
            evaluation = Evaluation(pool, config, workers, state.policy.objective)
            if steps >= config.steps:
                say(f"the run in {logdir.path} has done its {steps} steps: a larger --steps trains on")
            elif stored:
                say(f"resuming at step {steps}, with a learning rate of {state.learning_rate:.3g}, on {episodes}")
            else:
                source = f"the policy {state.origin.name}" if state.origin else "fresh weights"
                say(f"training for {config.steps} steps from {source}, on {episodes}, in {logdir.path}")
                logdir.save_start(state)

            # TensorFlow takes seconds to load: bad input has been refused by now.
            from ppo.training import CURVE_POINTS, Trainer

            rollback = Rollback(logdir, pool)
            while True:
                try:
                    with suppress(RollbackNeeded):
                        trainer = Trainer(state, logdir, evaluation.gain, rollback.guard)
                        trainer.run(pool, workers, CURVE_POINTS)
                        report = _report(logdir, trainer.state, config, evaluation, trainer.best_gain)
                finally:  # also when the dropped server was the last one, or the user has stopped the run
                    earlier = rollback.go_back()
                if not earlier:
                    return report
                state = replace(earlier, config=config, sources=state.sources)
                evaluation = Evaluation(pool, config, workers, state.policy.objective)


def evaluate(logdir: Logdir, servers: Servers, settings: Mapping[str, Any], objective: str | None = None) -> RunReport:
    """Measure the policy that `infer --policy` would take from `logdir`. Nothing is written there."""
    policy, state = read_policy(logdir.path, logdir.unchecked), logdir.checkpoint()
    if objective and policy.objective == ADVISED.get(objective):
        if not (advisor := policy.advisor(objective)):
            raise InputError(f"the policy in {logdir.path} has no {objective} advisor")
        policy, state = advisor, None
    _check_objective(policy, objective, f"the policy in {logdir.path}")
    _check_sources(servers, policy.objective)
    servers = servers.recalling(state.sources if state else None)
    config = structs.replace(state.config if state else new_config({}, policy.objective), **settings)
    with servers.connected(policy, config.workers) as pool:
        say(f"evaluating on {servers.described(policy.objective)}")
        evaluation = Evaluation(pool, config, config.workers or pool.width, policy.objective)
        return _report(logdir, state, config, evaluation, evaluation.gain(policy))
