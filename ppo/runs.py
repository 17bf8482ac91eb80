"""The two jobs of `passopt train`: train a policy, or evaluate a stored one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from passopt.errors import InputError
from passopt.policy.network import find_policy, load_policy
from ppo.checkpoint import Checkpoint, Progress
from ppo.config import Config, new_config, with_settings
from ppo.console import say
from ppo.evaluation import Evaluation
from ppo.logdir import Logdir
from ppo.rollback import LiarCaught, Rollback
from ppo.servers import Servers
from ppo.start import begun, check_objective, resumed


@dataclass(frozen=True)
class RunReport:
    steps: int
    updates: int
    episodes: int
    learning_rate: float | None  # the actor's, after decay; None for a policy with no checkpoint
    gain: float  # of the best policy
    random_gain: float
    functions: int  # for speed, programs
    tries: int  # for each function
    failures: Mapping[str, int]
    policy: str
    objective: str
    algorithm: str | None  # None for a policy with no checkpoint


def _check_sources(servers: Servers, objective: str) -> None:
    if objective == "speed" and (servers.corpus or servers.target):
        raise InputError("--corpus and --target are for size: a run for speed takes --workloads, and runs them here")
    if objective == "size" and (servers.workloads or servers.profiler or servers.noise):
        raise InputError("--workloads, --profiler and --noise are for a run with --objective speed")


def _report(logdir: Logdir, state: Checkpoint | None, config: Config, evaluation: Evaluation, gain: float) -> RunReport:
    progress = state.progress if state else Progress()
    return RunReport(
        steps=progress.steps,
        updates=progress.updates,
        episodes=progress.episodes,
        learning_rate=state.learning_rate if state else None,
        gain=gain,
        random_gain=evaluation.gain(None),
        functions=evaluation.functions,
        tries=config.episode_length,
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
            check_objective(stored.policy, objective, f"the run in {logdir.path}")
        _check_sources(servers, stored.policy.objective if stored else servers.objective)
        state = resumed(stored, settings) if stored else begun(init, settings, servers, logdir.unchecked)
        config, steps = state.config, state.progress.steps
        with servers.connected(state.policy, config.workers) as fleet:
            workers = config.workers or fleet.width
            evaluation = Evaluation(fleet, config, workers, state.policy.objective)
            if steps >= config.steps:
                say(f"the run in {logdir.path} has done its {steps} steps: a larger --steps trains on")
            elif stored:
                say(f"resuming at step {steps}, with a learning rate of {state.learning_rate:.3g}")
            else:
                source = f"the policy {state.origin.name}" if state.origin else "fresh weights"
                say(f"training for {config.steps} steps from {source}, in {logdir.path}")

            from ppo.training import Trainer  # TensorFlow takes seconds to load: bad input has been refused by now

            rollback = Rollback(logdir, fleet)
            while True:
                try:
                    with suppress(LiarCaught):
                        trainer = Trainer(state, logdir, evaluation, rollback.guard)
                        trainer.run(fleet, workers)
                        report = _report(logdir, trainer.state, config, evaluation, trainer.best_gain)
                finally:  # also when the liar was the last server, or the user has stopped the run
                    earlier = rollback.go_back()
                if not earlier:
                    return report
                state = replace(earlier, config=config)
                evaluation = Evaluation(fleet, config, workers, state.policy.objective)


def evaluate(logdir: Logdir, servers: Servers, settings: Mapping[str, Any], objective: str | None = None) -> RunReport:
    """Measure the policy that `infer --policy` would take from `logdir`. Nothing is written there."""
    policy, state = load_policy(logdir.path, logdir.unchecked), logdir.checkpoint()
    check_objective(policy, objective, f"the policy in {logdir.path}")
    _check_sources(servers, policy.objective)
    config = with_settings(state.config if state else new_config({}, policy.objective), settings)
    with servers.connected(policy, config.workers) as fleet:
        evaluation = Evaluation(fleet, config, config.workers or fleet.width, policy.objective)
        return _report(logdir, state, config, evaluation, evaluation.gain(policy))
