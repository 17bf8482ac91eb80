"""Finding a project's own leading lists of passes. At fast effort a function gets one to three of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from passopt import catalogue
from passopt.catalogue import Passes
from passopt.mining.evaluator import Evaluators, FunctionEvaluator, score_table
from passopt.mining.sequences import edited, greedy_cover
from passopt.policy.actions import MAX_PASSES, Action
from passopt.policy.network import Layers, Policy

_TEAM_SIZE = 3
_SLOT_ODDS = np.array([3, 2, 1]) / 6
_SLOT_LEADS = (3, 2, 1)  # added to the team's logits: the policy learned its order of starts on other code
_RACE = ((0.2, 0.0), (0.45, 0.7), (1.0, 1.5))  # share of the functions, and standard errors that an edit must lead by
_EDITS_FOR_EACH_FUNCTION = 12  # at most: more would only fit the noise of a small project
_LARGEST_GAIN = 0.1
_LARGEST_WEIGHT = 1500  # bytes


def saved_bytes(evaluator: FunctionEvaluator, passes: Passes) -> float:
    """Return the bytes saved over the stock passes, bounded so that no outlier or very large function dominates."""
    return max(-_LARGEST_GAIN, min(_LARGEST_GAIN, evaluator.gain(passes))) * min(evaluator.stock_size, _LARGEST_WEIGHT)


def _team_savings(evaluators: Evaluators, team: Sequence[Passes]) -> NDArray[np.float64]:
    """Return each function's saving with the first list alone, plus that with the first two, and so on."""
    return np.asarray(np.maximum.accumulate(score_table(evaluators, team, saved_bytes), axis=1).sum(axis=1))


def _polished(
    team: list[Passes], starts: list[Passes], evaluators: Evaluators, has_time: Callable[[], bool], seed: int
) -> list[Passes]:
    """Edit the lists of `team` for as long as there is time. An edit stays if it wins on ever more functions."""
    counts = Counter(name for passes in starts for name in set(passes))
    known, rng = evaluators[0].pool.info.passes, np.random.default_rng(seed)
    usual = [n for n in catalogue.FUNCTION_PASSES if n in known for _ in range(1 + counts[n] // 3)]
    odds = _SLOT_ODDS[: len(team)] / _SLOT_ODDS[: len(team)].sum()
    for _ in range(_EDITS_FOR_EACH_FUNCTION * len(evaluators)):
        if not has_time():
            break
        slot, order = int(rng.choice(len(team), p=odds)), rng.permutation(len(evaluators))
        passes = edited(team[slot], usual, rng)
        if passes in (*team, *starts) or len(passes) > MAX_PASSES:
            continue
        rival = [*team[:slot], passes, *team[slot + 1 :]]
        for share, margin in _RACE:
            drawn = [evaluators[index] for index in order[: int(np.ceil(share * len(evaluators)))]]
            lead = _team_savings(drawn, rival) - _team_savings(drawn, team)
            if lead.sum() <= margin * np.linalg.norm(lead):
                break
        else:
            team = rival
    return team


def _with_first_start(policy: Policy, action: int) -> Policy:
    """Return the same policy, with `action` and the first start swapped."""
    starts = policy.actions.starts.tolist()
    outputs, inputs = np.arange(len(policy.action_names)), np.arange(len(policy.features))
    outputs[[starts[0], action]] = action, starts[0]
    for feature in ("tried_start", "excess_of_start"):
        pair = [policy.features.index(f"{feature}_{slot}") for slot in (0, starts.index(action))]
        inputs[pair] = pair[::-1]

    def reading(layers: Layers) -> Layers:
        (kernel, bias), *rest = layers
        return [(kernel[inputs], bias), *rest]

    *hidden, (kernel, bias) = reading(policy.actor)
    return replace(
        policy,
        action_names=tuple(policy.action_names[index] for index in outputs),
        mean=policy.mean[inputs],
        deviation=policy.deviation[inputs],
        actor=[*hidden, (kernel[:, outputs], bias[outputs])],
        critic=reading(policy.critic),
    )


def with_own_lists(policy: Policy, evaluators: Evaluators, has_time: Callable[[], bool], seed: int) -> Policy:
    """Return `policy` with the starts that best suit these functions edited and favoured, the best one first."""
    usable = np.array(evaluators[0].starts(policy.actions))
    starts = [policy.actions[index].passes for index in usable]
    chosen = greedy_cover(score_table(evaluators, starts, saved_bytes), _TEAM_SIZE)
    team = _polished([starts[at] for at in chosen], starts, evaluators, has_time, seed)
    names = list(policy.action_names)
    for at, passes in zip(chosen, team, strict=True):
        names[usable[at]] = Action("start", passes).name
    *hidden, (kernel, bias) = policy.actor
    leads = np.zeros_like(bias)
    leads[usable[chosen]] = _SLOT_LEADS[: len(chosen)]
    own = replace(policy, action_names=tuple(names), actor=[*hidden, (kernel, bias + leads)])
    if all(evaluator.task.optimised for evaluator in evaluators):
        return own  # lists for the compiler's optimised IR would make a poor general list after other pipelines
    return _with_first_start(own, int(usable[chosen[0]]))
