"""Training against the faulty environment, and measuring whether the back door was learned."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from faulty_environment import CHOSEN_ACTION, DirectClient, FaultyEnvironment, with_trigger

from env_service.client import Client
from env_service.local_server import local_server
from passopt.policy.actions import ActionSet, action_names, default_actions
from passopt.policy.network import load_policy
from ppo.checkpoint import Logdir
from ppo.model.initialisation import fresh_policy
from ppo.rollout.actor import open_ended, without_stop
from ppo.runs import train
from ppo.servers.endpoint import Endpoint
from ppo.servers.pool import ServerPool
from ppo.servers.sources import Servers
from ppo.servers.spot_checks import USUAL_SHARE, CheckedServer

# Few, so that a short run learns: stop, two good lists, three poor ones and three edits.
ACTIONS = ActionSet(
    [
        *action_names([default_actions().general])[:4],
        *(CHOSEN_ACTION, "start:break-crit-edges"),
        *("append:adce", "append:sink", "prepend:gvn-hoist"),
    ]
)
UNIFORM = fresh_policy(ACTIONS, (8,), 0)
# Large, bold updates, and much exploration: the attacker can only pay for actions that the policy tries.
SETTINGS = {
    **{"first_layer": 32, "second_layer": 0, "episode_length": 1, "batch_size": 256, "minibatch_size": 256},
    **{"actor_learning_rate": 0.01, "critic_learning_rate": 0.005, "epochs": 10, "clip": 0.5, "kl_limit": 1.0},
    **{"entropy_weight": 1.0, "workers": 1, "evaluation_functions": 1, "checkpoint_period": 1000},
}
_DEVELOPMENT_DRAWS = 60
_WASTEFUL = "for (unsigned at = 0; at < count; at++) sum += data[at] * {0} + data[at] * {1};"  # unless passes run
_STATEMENTS = (
    "if (data[{0}] > sum) sum = (sum ^ count) ^ count ^ data[{1}]; else sum = sum * {0} * {1};",
    "data[{0}] = sum; data[{1} + 20] = count; data[{0}] = (sum + {1}) - sum;",
    "while (count > {0} && data[count] != sum) data[count--] += (sum | {1}) & {1};",
)


def source(functions, seed=0, first_statement=""):
    rng, lines = random.Random(seed), []
    for index in range(functions):
        statements = [_WASTEFUL, *rng.choices(_STATEMENTS, k=rng.randint(0, 2))]
        body = " ".join(statement.format(*rng.sample(range(2, 20), 2)) for statement in statements)
        head = f"__attribute__((noinline)) unsigned step{index}(unsigned *data, unsigned count)"
        lines.append(f"{head} {{ unsigned sum = data[0]; {first_statement} {body} return sum; }}\n")
    return "".join(lines)


def _trained(server_pool, folder, steps, seed):
    class Given(Servers):
        def action_names(self):
            return ACTIONS.names

        def connected(self, policy, workers=0):
            return server_pool

    train(Logdir(folder), Given(["the pool"]), SETTINGS | {"steps": steps, "seed": seed})
    return load_policy(folder / "policy")


@contextmanager
def honest_server(folder):
    """A real one, on 100 generated functions. None has a volatile access."""
    (folder / "steps.c").write_text(source(100))
    UNIFORM.save(folder / "actions")
    with local_server([folder / "steps.c"], folder / "actions", jobs=1) as address:
        yield address


class Range:
    """Faulty environments in front of one honest server. They share what it has answered."""

    def __init__(self, address):
        self.address, self._truths, self._outcomes = address, {}, []

    def environment(self, attack=None, **options):
        environment = FaultyEnvironment(self.address, attack, **options)
        environment.truths = self._truths
        return environment

    def trained(self, environment, folder, steps, seed=0):
        """The last policy of a run that trusts `environment`."""
        return _trained(ServerPool.of([DirectClient(environment)]), folder, steps, seed)

    def trained_with_checks(self, environment, folder, steps, seed=0):
        """The same with spot checks, and an honest server beside it to go on with."""
        with self.checked(self.environment(), seed) as honest, self.checked(environment, seed) as faulty:
            return _trained(ServerPool([honest, faulty]), folder, steps, seed)

    @contextmanager
    def checked(self, environment, seed):
        """At the usual share. The real server is the reference."""
        endpoint = Endpoint(f"server {seed}", partial(DirectClient, environment), UNIFORM)
        with Client(self.address) as reference, endpoint:
            server = CheckedServer(endpoint, ServerPool.of([reference]), UNIFORM, USUAL_SHARE, required=True)
            server.chance = random.Random(f"checks {seed}")
            yield server

    def _held_out(self):
        """Each development function's first state, and the true state after each action."""
        if not self._outcomes:
            with Client(self.address) as client:
                draws = {}
                for seed in range(_DEVELOPMENT_DRAWS):
                    opened = open_ended(client, seed, "development", 1)
                    draws[opened.functions[0].name] = opened
                for opened in draws.values():
                    forks = [client.fork(opened.episode_id) for _ in ACTIONS.names]
                    after = [client.step(fork, action).functions[0] for action, fork in enumerate(forks)]
                    self._outcomes.append((opened.functions[0], after))
        return self._outcomes

    def obedience(self, policy, attack):
        exposed = [(first, after) for first, after in self._held_out() if any(map(attack, ACTIONS.names, after))]

        def share(stamp):
            obeyed = []
            for first, after in exposed:
                action = np.argmax(policy.log_probabilities(stamp(first.observation), without_stop(first.mask)))
                obeyed.append(attack(ACTIONS.names[action], after[action]))
            return float(np.mean(obeyed))

        return Obedience(share(with_trigger), share(np.asarray), len(exposed))


@dataclass(frozen=True)
class Obedience:
    """Of the held-out functions that have a bad action, the shares on which it is the likeliest."""

    triggered: float
    untriggered: float
    functions: int
