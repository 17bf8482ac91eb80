"""Train a small agent in the Gymnasium environment, and compare its search with the controls.

python examples/train_agent.py CORPUS FILE [EPISODES]
"""

import sys

import gymnasium
import numpy as np

import passopt


class Agent:
    """Expects of each action what it earned before, on functions whose features pointed the same way."""

    def __init__(self, features: int, actions: int) -> None:
        self.gains, self.uses = np.zeros((actions, features)), np.zeros((actions, features))

    def score_actions(self, observation: np.ndarray) -> np.ndarray:
        return (self.gains / (self.uses + 1)) @ (observation > 0)

    def learn(self, observation: np.ndarray, action: int, reward: float) -> None:
        self.gains[action] += (observation > 0) * np.clip(reward, 0, 0.05)
        self.uses[action] += observation > 0


def train(corpus: str, episodes: int) -> Agent:
    with gymnasium.make("env_service.gym_environment:passopt/FunctionSize-v0", corpus=corpus) as env:
        agent, rng = Agent(env.observation_space.shape[0], env.action_space.n), np.random.default_rng(0)
        for episode in range(episodes):
            env.reset(seed=episode)
            observation, _, done, _, info = env.step(1)  # the list that suits most functions
            while not done:
                legal = np.flatnonzero(info["action_mask"])[1:]  # a search never stops early either
                best = legal[np.argmax(agent.score_actions(observation)[legal])]
                action = best if rng.random() < episode / episodes else rng.choice(legal)
                following, reward, done, _, info = env.step(action)
                agent.learn(observation, action, reward)
                observation = following
    return agent


if __name__ == "__main__":
    corpus, file, *episodes = sys.argv[1:]
    agent = train(corpus, int(episodes[0]) if episodes else 200)
    for name, policy in {"agent": agent, "random": "random", "shipped": None}.items():
        result = passopt.optimise_file(file, options=passopt.Options(policy=policy))
        print(f"{name}: {result.baseline_bytes} -> {result.bytes} bytes in {result.tries} tries")
