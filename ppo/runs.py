"""The two jobs of `passopt train`: train a policy, or evaluate a stored one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from passopt.policy import find_policy, load_policy
from ppo.checkpoint import Checkpoint, Progress
from ppo.config import Config, with_settings
from ppo.console import say
from ppo.evaluation import Evaluation
from ppo.logdir import Logdir
from ppo.servers import Servers
from ppo.start import begun, resumed


@dataclass(frozen=True)
class RunReport:
    steps: int
    updates: int
    episodes: int
    learning_rate: float | None  # the actor's, after decay; None for a policy with no checkpoint
    gain: float  # of the best policy
    random_gain: float
    functions: int
    tries: int  # for each function
    failures: Mapping[str, int]
    policy: str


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
    )


def train(logdir: Logdir, servers: Servers, settings: Mapping[str, Any], init: str | None = None) -> RunReport:
    """Resume the run in `logdir`, or begin one. `settings` are the hyperparameters that the user gave."""
    with logdir.locked():
        stored = logdir.checkpoint()
        state = resumed(stored, settings) if stored else begun(init, settings, servers, logdir.unchecked)
        config, steps = state.config, state.progress.steps
        with servers.connected(state.policy, config.workers) as fleet:
            workers = config.workers or fleet.width
            evaluation = Evaluation(fleet.clients, config, workers)
            if steps >= config.steps:
                say(f"the run in {logdir.path} has done its {steps} steps: a larger --steps trains on")
            elif stored:
                say(f"resuming at step {steps}, with a learning rate of {state.learning_rate:.3g}")
            else:
                source = f"the policy {state.origin.name}" if state.origin else "fresh weights"
                say(f"training for {config.steps} steps from {source}, in {logdir.path}")

            from ppo.training import Trainer  # TensorFlow takes seconds to load: bad input has been refused by now

            trainer = Trainer(state, logdir, evaluation)
            trainer.run(fleet, workers)
            return _report(logdir, trainer.state, config, evaluation, trainer.best_gain)


def evaluate(logdir: Logdir, servers: Servers, settings: Mapping[str, Any]) -> RunReport:
    """Measure the policy that `infer --policy` would take from `logdir`. Nothing is written there."""
    policy, state = load_policy(logdir.path, logdir.unchecked), logdir.checkpoint()
    config = with_settings(state.config if state else Config(), settings)
    with servers.connected(policy, config.workers) as fleet:
        evaluation = Evaluation(fleet.clients, config, config.workers or fleet.width)
        return _report(logdir, state, config, evaluation, evaluation.gain(policy))
