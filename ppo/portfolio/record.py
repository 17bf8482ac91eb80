"""What a portfolio's folder remembers of its run: the configuration, and the time that each phase has taken."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from passopt.errors import InputError
from passopt.storage import read_versioned, write_json

RECORD_VERSION = 1
RECORD_FILE = "run.json"
MIXED_FOLDER = "q-mixing"


class GameConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of `passopt portfolio`, from which its flags follow."""

    rounds: Annotated[int, Meta(description="most best responses", ge=1, le=63)] = 6
    least_gain: Annotated[float, Meta(description="stop when a best response adds less payoff", ge=0, le=1)] = 0.01
    steps: Annotated[int, Meta(description="of DQN, for each response and each family", ge=1, le=10**9)] = 4000
    learning_rate: Annotated[float, Meta(description="of DQN's advantages", ge=1e-9, le=1)] = 5e-5
    tries: Annotated[int, Meta(description="for each function, in training and in a payoff", ge=1, le=256)] = 4
    functions: Annotated[int, Meta(description="of each family in a payoff", ge=1, le=100_000)] = 60
    seed: Annotated[int, Meta(description="of the functions drawn and of training", ge=0, le=2**31)] = 0


_MAY_CHANGE = ("rounds", "least_gain")


class _StoredRun(Struct, kw_only=True):
    version: int = RECORD_VERSION
    config: GameConfig
    inputs: str  # a hash of the corpus, the first policy and the LLVM
    seconds: dict[str, float] = {}


class RunRecord:
    """A portfolio run's stored settings and times. Settings that are given again must not change the game."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], inputs: str) -> None:
        self.folder, self._path = folder, folder / RECORD_FILE
        if self._path.exists():
            self._stored = read_versioned(self._path, _StoredRun, "portfolio run", RECORD_VERSION)
        else:
            self._stored = _StoredRun(config=GameConfig(**settings), inputs=inputs)
        if self._stored.inputs != inputs:
            raise InputError(f"the run in {folder} had another corpus, policy or LLVM: choose another folder")
        for name, value in settings.items():
            if name not in _MAY_CHANGE and value != (stored := getattr(self._stored.config, name)):
                raise InputError(
                    f"the run in {folder} has {name} = {stored}, which cannot change: choose another folder"
                )
        self.config = self._stored.config = msgspec.structs.replace(self._stored.config, **settings)
        self.seconds = self._stored.seconds  # on the clock, summed over every start of the run

    def _save(self) -> None:
        write_json(self._path, msgspec.to_builtins(self._stored))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._save()
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - started, 3)
            self._save()
