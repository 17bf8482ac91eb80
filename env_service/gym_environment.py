"""A Gymnasium environment on the client. Importing this module registers it as passopt/FunctionSize-v0."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, SupportsInt

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle
from numpy.typing import NDArray

from env_service.client import Client, FunctionState
from env_service.limits import DEFAULT_EPISODE_LENGTH
from env_service.local_server import local_server
from passopt.errors import InputError, ServerError

ENVIRONMENT_ID = "passopt/FunctionSize-v0"
_OBSERVATION_BOUND = 64.0  # every feature is a share, a flag or the logarithm of a count
_NO_EXPIRY = ("idle_seconds=999999999",)  # its one client may rest for any time, as in a notebook

Observation = NDArray[np.float32]


class FunctionSizeEnv(gymnasium.Env[Observation, SupportsInt], EzPickle):
    """An episode is one function, an action edits its passes, and the rewards add up to the gain in size.

    Without `address` it starts a server of its own, for `corpus`, `policy` and `target`. A masked action uses up
    a step and changes nothing. A pickled copy has the same settings and needs a reset.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        split: str = "training",
        length: int = DEFAULT_EPISODE_LENGTH,
        keep_best: bool = True,
        corpus: Sequence[Path | str] | Path | str = (),
        policy: Path | str | None = None,
        target: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        EzPickle.__init__(
            self, address, split=split, length=length, keep_best=keep_best, corpus=corpus, policy=policy, target=target
        )
        if render_mode is not None:
            raise InputError(f"the environment has no render mode {render_mode!r}")
        if address and (corpus or policy or target):
            raise InputError(f"the server at {address} has its own corpus, policy and target")
        self._split, self._length, self._keep_best = split, length, keep_best
        self._episode_id: str | None = None
        with ExitStack() as resources:
            paths = [corpus] if isinstance(corpus, str | Path) else corpus
            address = address or resources.enter_context(local_server(paths, policy, target, limits=_NO_EXPIRY))
            self._client = resources.enter_context(Client(address))
            self.description = self._client.describe()
            self._resources = resources.pop_all()
        weakref.finalize(self, self._resources.close)
        width = len(self.description.feature_names)
        self.observation_space = gymnasium.spaces.Box(-_OBSERVATION_BOUND, _OBSERVATION_BOUND, (width,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(self.description.action_names))
        self._mask = np.ones(len(self.description.action_names), np.bool_)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # EzPickle builds a second object, and would take the server down with it.
        FunctionSizeEnv.__init__(self, *state["_ezpickle_args"], **state["_ezpickle_kwargs"])

    def action_masks(self) -> NDArray[np.bool_]:
        """Return which actions are legal now."""
        return self._mask.copy()

    def _observe(self, function: FunctionState) -> tuple[Observation, dict[str, Any]]:
        self._mask = function.mask
        return function.observation.copy(), {
            "action_mask": function.mask.astype(np.int8),  # as Discrete.sample takes it
            "function": function.name,
            "baseline_cost": function.baseline_cost,
            "cost": function.cost,
            "passes": function.passes,
            "changed": function.changed,
            "failure": function.failure or "",
        }

    def _leave_episode(self) -> None:
        episode_id, self._episode_id = self._episode_id, None
        if episode_id:
            with suppress(ServerError):  # it expires by itself
                self._client.close_episode(episode_id)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._leave_episode()
        opened = self._client.reset(int(self.np_random.integers(1 << 63)), self._split, self._length, self._keep_best)
        self._episode_id = opened.episode_id
        return self._observe(opened.functions[0])

    def step(self, action: SupportsInt) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._episode_id:
            raise gymnasium.error.ResetNeeded("no episode is open: call reset")
        result = self._client.step(self._episode_id, int(action))
        if result.terminated or result.truncated:
            self._episode_id = None
        observation, details = self._observe(result.functions[0])
        # For size the observation counts the steps left, so the limit is part of the task and no value lies beyond it.
        terminated = result.terminated or (result.truncated and self.description.objective == "size")
        return observation, result.functions[0].reward, terminated, result.truncated and not terminated, details

    def close(self) -> None:
        self._leave_episode()
        self._resources.close()


gymnasium.register(ENVIRONMENT_ID, entry_point=f"{__name__}:FunctionSizeEnv")
