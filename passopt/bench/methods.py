"""The search methods that are compared, by name."""

from passopt.bench.controls import FixedProposer, GeneticProposer, GreedyProposer
from passopt.cache import cache_key
from passopt.policy.network import NETWORKS, Policy
from passopt.policy.proposers import PolicyProposer, Proposer, RandomProposer

_CONTROLS = {"random": RandomProposer, "greedy": GreedyProposer, "genetic": GeneticProposer, "fixed": FixedProposer}


def proposer_for(method: str, policy: Policy) -> Proposer:
    if method == "policy":
        return PolicyProposer(policy)
    if method == "opentuner":
        from passopt.bench.opentuner_control import OpenTunerProposer  # an optional package

        return OpenTunerProposer(policy.actions)
    return _CONTROLS[method](policy.actions)


def method_identity(method: str, policy: Policy) -> str:
    """A control uses only the policy's actions, so its results outlive a change of weights."""
    layers = (*(layer for network in NETWORKS for layer in getattr(policy, network)), (policy.mean, policy.deviation))
    weights = [array.tobytes() for layer in layers for array in layer] if method == "policy" else []
    return cache_key(policy.action_names, weights, *filter(None, [policy.defaults])).hex()[:12]
