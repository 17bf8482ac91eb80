"""Undoing all that a run may have learned from a server which later fails a spot check."""

import hashlib
import shutil
from dataclasses import replace

from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir
from ppo.console import TROUBLE, say
from ppo.servers.pool import ServerPool
from ppo.servers.spot_checks import CheckedServer


class RollbackNeeded(Exception):
    """The run has learned from a server that failed a spot check, and must go back before it goes on."""


class Rollback:
    """Keeps a snapshot of the run from before each server's first unchecked episode, on disk as runs are resumed."""

    def __init__(self, logdir: Logdir, pool: ServerPool) -> None:
        self._logdir, self._root = logdir, logdir.path / "rollback"
        self._servers = [member for member in pool.members if isinstance(member, CheckedServer)]
        if not logdir.has_checkpoint:  # they are of a run that the user has deleted
            shutil.rmtree(self._root, ignore_errors=True)

    def guard(self, state: Checkpoint, best: Policy | None) -> None:
        """Take any snapshot that is due, before episodes change `state` or `best`, or raise RollbackNeeded."""
        for server in self._servers:
            if server.tally.unchecked and not (snapshot := self._snapshot(server)).has_checkpoint:
                snapshot.save_whole(state, best)
        if any(server.disagreed and self._snapshot(server).has_checkpoint for server in self._servers):
            raise RollbackNeeded

    def go_back(self) -> Checkpoint | None:
        """If the run has learned from a server that failed a check, restore its folder and return the state there."""
        failed = [server for server in self._servers if server.disagreed]
        self._servers = [server for server in self._servers if server not in failed]
        found = [(state, snapshot) for snapshot in map(self._snapshot, failed) if (state := snapshot.checkpoint())]
        if not found:
            return None
        state, snapshot = min(found, key=lambda pair: pair[0].progress.steps)
        if latest := self._logdir.checkpoint():
            latest.save(self._logdir.path / "discarded.npz")
            state = replace(state, config=latest.config)
        self._logdir.save_whole(state, snapshot.best())
        for other in (Logdir(path, self._logdir.unchecked) for path in self._root.iterdir()):
            # A later snapshot has learned from the dropped server too.
            if (theirs := other.checkpoint()) and theirs.progress.steps > state.progress.steps:
                other.save_whole(state, snapshot.best())
        for _, used in found:
            shutil.rmtree(used.path, ignore_errors=True)
        say(f"went back to step {state.progress.steps}, before the first unchecked episode of that server", TROUBLE)
        return state

    def _snapshot(self, server: CheckedServer) -> Logdir:
        return Logdir(self._root / hashlib.sha256(server.name.encode()).hexdigest()[:16], self._logdir.unchecked)
