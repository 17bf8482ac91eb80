"""The data for fine-tuning and meta-training: a policy's first choices, each with what every start would have saved."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from passopt.adaptation.list_search import saved_bytes
from passopt.compiler.toolchain import Compiler
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, CorpusEntry
from passopt.engines.pool import EnginePool
from passopt.mining.evaluator import Evaluators, FunctionEvaluator, best_sizes, draw_evaluators, without_giants
from passopt.mining.examples import Examples, Rows
from passopt.policy.actions import ActionSet
from passopt.policy.network import Floats, Policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.budget import EFFORTS

_TRIES = 3
_HISTORIES = 3
_EXPLORATION = 3.0  # the temperature at which a history's starts are drawn
_FOLDS = 4


def measure_starts(evaluator: FunctionEvaluator, actions: ActionSet) -> Floats:
    """Return the bytes that each start saves, with NaN for those that the engine cannot run."""
    saved = {start: saved_bytes(evaluator, actions[start].passes) for start in evaluator.starts(actions)}
    return np.array([saved.get(start, np.nan) for start in actions.starts], np.float32)


def _rows(policy: Policy, evaluator: FunctionEvaluator, rng: np.random.Generator) -> Iterator[tuple[Floats, Floats]]:
    actions, saved = policy.actions, measure_starts(evaluator, policy.actions)
    for _ in range(_HISTORIES):
        episode = evaluator.episode(actions)
        for _ in range(_TRIES):
            if not (legal := episode.mask()[actions.starts]).any():
                break
            observation = episode.observation()
            gained = np.maximum(0, saved - saved_bytes(evaluator, episode.passes)) if episode.current else saved
            yield observation, np.where(legal, gained, np.nan).astype(np.float32)
            logits = policy.scores(observation).actions[actions.starts] + _EXPLORATION * rng.gumbel(size=len(legal))
            action = int(actions.starts[np.argmax(np.where(legal, logits, -np.inf))])
            episode.record(actions[action].passes, evaluator.measure(actions[action].passes), action)


def gather_choices(policy: Policy, evaluators: Evaluators, pool: EnginePool, seed: int) -> Examples:
    """Return observations of each function, with the bytes that each start saves from there (NaN if illegal)."""

    def rows_of(index: int) -> Rows:
        return list(_rows(policy, evaluators[index], np.random.default_rng([seed, index])))

    return Examples.of(pool.threads.map(rows_of, range(len(evaluators))))


class StartGains(Struct, frozen=True):
    """A policy's gains over the stock passes at fast effort, as a mean over tasks."""

    before: float
    after: float  # fine-tuning on the task's other functions


def task_evaluators(
    corpus: Corpus, entries: Sequence[CorpusEntry], compiler: Compiler, pool: EnginePool, functions: int, seed: int
) -> dict[tuple[str, str], list[FunctionEvaluator]]:
    """Draw up to `functions` functions for each task: a project and target of `entries` that has as many."""
    by_task: dict[tuple[str, str], list[CorpusEntry]] = defaultdict(list)
    for entry in entries:
        by_task[entry.project, entry.target].append(entry)
    tasks = {}
    for key, every in by_task.items():
        found = without_giants(every)
        if sum(len(entry.functions) for entry in found) >= functions:
            sampler = TaskSampler(corpus, found, compiler, pool)
            tasks[key] = list(draw_evaluators(sampler, np.random.default_rng(seed), functions))
    return {key: evaluators for key, evaluators in tasks.items() if len(evaluators) >= 2}


def compare_starts(
    starts: Mapping[str, Policy],
    tasks: Sequence[Evaluators],
    fine_tuned: Callable[[Policy, Examples], Policy],
    pool: EnginePool,
    seed: int,
) -> dict[str, StartGains]:
    """Return each policy's gains. A function is measured with a policy fine-tuned on the other folds of its task."""

    def size(policy: Policy, evaluators: Evaluators) -> int:
        return sum(best_sizes(PolicyProposer(policy), evaluators, EFFORTS["fast"], seed))

    def gains(policy: Policy, evaluators: Evaluators) -> tuple[float, float]:
        choices, indices = gather_choices(policy, evaluators, pool, seed), np.arange(len(evaluators))
        before = after = 0
        for fold in range(min(_FOLDS, len(evaluators))):
            held_out, others = evaluators[fold::_FOLDS], choices.of_groups(indices[indices % _FOLDS != fold])
            before += size(policy, held_out)
            after += size(fine_tuned(policy, others), held_out)
        stock = max(1, sum(evaluator.stock_size for evaluator in evaluators))
        return 1 - before / stock, 1 - after / stock

    return {
        name: StartGains(*np.mean([gains(policy, evaluators) for evaluators in tasks], axis=0).tolist())
        for name, policy in starts.items()
    }
