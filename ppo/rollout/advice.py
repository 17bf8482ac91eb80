"""How a worker plays an advisor's episode. Each candidate that it answers is one step, and a sample of its own."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from env_service.client import Client, StatusError
from passopt.policy.advice import ADVICE
from passopt.policy.network import Policy, masked_log_softmax
from ppo.rollout.actor import Actor, EpisodeGain, Rollout, Trajectory


def consult(client: Client, seed: int, split: str, policy: Policy | None, rng: np.random.Generator | None) -> Rollout:
    """Play one episode to its end, and return a trajectory for each round. The episode's gain is its total reward.

    Each answer is drawn with `rng`, or without one is the likeliest. Without a `policy`, all are equally likely.
    """
    opened = client.reset(seed, split)
    states, rounds, tries, failures = opened.functions, list[Trajectory](), 0, tuple[str, ...]()
    try:
        while states:
            seen, legal = np.stack([state.observation for state in states]), np.ones((len(states), len(ADVICE)), bool)
            odds = masked_log_softmax(policy.advise(seen) if policy else np.zeros(legal.shape, np.float32), legal)
            actions = np.argmax(odds + (rng.gumbel(size=odds.shape) if rng else 0), axis=1).astype(np.int32)
            result = client.advise(opened.episode_id, actions.tolist())
            states, tries = result.functions, result.tries
            if result.failure:
                failures = (result.failure,)
                break
            chosen, rewards = odds[np.arange(len(odds)), actions], np.array(result.rewards, np.float32)
            rounds.append(
                Trajectory(policy.own_features(seen) if policy else seen, legal, actions, chosen, rewards, True)
            )
    finally:
        with suppress(StatusError):  # it would hide the error that ended the episode
            client.close_episode(opened.episode_id)
    outcome = EpisodeGain(sum(float(each.rewards.sum()) for each in rounds), 0)
    return Rollout(sum(each.steps for each in rounds), tuple(rounds), (outcome,), failures, tries)


@dataclass(frozen=True)
class AdviceActor(Actor):
    """Plays one whole episode at each call, however many steps that takes."""

    def play(self, client: Client, length: int, rng: np.random.Generator, worker: int = 0) -> Rollout:
        return consult(client, int(rng.integers(2**63)), "training", self.policy, rng)
