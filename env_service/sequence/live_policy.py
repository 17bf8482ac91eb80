"""The policy that a server searches with, which may be replaced while the server runs."""

import hashlib
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from env_service.server.monitoring import LOG, POLICY_LOADS
from passopt.driver.policies import CONTROLS, PolicyName, is_portfolio, load_proposer, named_proposer, policy_folder
from passopt.errors import InputError, PassoptError
from passopt.policy.network import Policy, find_policy, shipped_policy
from passopt.policy.proposers import Proposer
from passopt.storage import read_bytes


@dataclass(frozen=True)
class ServedPolicy:
    """One version of the server's policy, with the digest by which replies name it."""

    policy: Policy  # of a portfolio, the first; with a control, the shipped one
    proposer: Proposer
    identity: str


class LivePolicy:
    """Reads the named policy again when its files change, and keeps the old one if the new one is bad."""

    def __init__(self, objective: str = "size", name: PolicyName = None, unchecked: bool = False) -> None:
        self.objective, self._name, self._unchecked = objective, name, unchecked
        self._folder = policy_folder(name) or shipped_policy(objective)
        self._lock, self._stamp = threading.Lock(), self._stamp_now()
        self._served = self._load()

    def _files(self) -> list[Path]:
        if is_portfolio(self._folder):
            return sorted((*self._folder.glob("*"), *self._folder.glob("members/*/*")))
        return sorted(find_policy(self._folder).iterdir())

    def _stamp_now(self) -> object:
        with suppress(InputError, OSError):
            files = ((file, file.stat()) for file in self._files())
            return {(file, status.st_ino, status.st_size, status.st_ctime_ns) for file, status in files}
        return None

    def _load(self) -> ServedPolicy:
        proposer = load_proposer(self._folder, self._unchecked, self.objective)
        if self._name in CONTROLS:
            return ServedPolicy(proposer.policy, named_proposer(self._name, objective=self.objective), str(self._name))
        specs = b"".join(read_bytes(file) for file in self._files() if file.suffix == ".json")  # they name the weights
        return ServedPolicy(proposer.policy, proposer, hashlib.sha256(specs).hexdigest()[:12])

    def current(self) -> ServedPolicy:
        """Return the newest good policy. A search keeps the one that it began with."""
        with self._lock:
            if (stamp := self._stamp_now()) != self._stamp:
                self._stamp = stamp
                try:
                    self._served = self._load()
                except (PassoptError, OSError) as error:
                    POLICY_LOADS.labels("refused").inc()
                    LOG.warning("policy refused", extra={"reason": str(error), "policy": self._served.identity})
                else:
                    POLICY_LOADS.labels("taken").inc()
                    LOG.info("policy taken up", extra={"folder": str(self._folder), "policy": self._served.identity})
            return self._served
