"""Undoing all that a run may have learned from a server which is later caught lying."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir
from ppo.console import TROUBLE, say
from ppo.servers.pool import ServerPool
from ppo.servers.spot_checks import CheckedServer

_FOLDER, _DISCARDED = "rollback", "discarded.npz"


class RollbackNeeded(Exception):
    """The run must go back before it goes on."""


class Rollback:
    """Keeps the run as it was before each server's first unchecked episode: on disk, since a run may be resumed."""

    def __init__(self, logdir: Logdir, pool: ServerPool) -> None:
        self._logdir = logdir
        self._servers = [member for member in pool.members if isinstance(member, CheckedServer)]
        if not logdir.has_checkpoint:  # they are of a run that the user has deleted
            shutil.rmtree(logdir.path / _FOLDER, ignore_errors=True)

    def guard(self, state: Checkpoint, best: Policy | None) -> None:
        """Call before episodes are used to change `state` or `best`. Raises RollbackNeeded if they must not be."""
        for server in self._servers:
            if server.tally.unchecked and not (kept := self._kept(server)).has_checkpoint:
                kept.save_whole(state, best)
        if any(server.lied and self._kept(server).has_checkpoint for server in self._servers):
            raise RollbackNeeded

    def go_back(self) -> Checkpoint | None:
        """Put the run's folder back if a liar has had a part in it, and return the state that it then holds."""
        liars = [server for server in self._servers if server.lied]
        self._servers = [server for server in self._servers if server not in liars]
        found = [(state, kept) for kept in map(self._kept, liars) if (state := kept.checkpoint())]
        if not found:
            return None
        state, kept = min(found, key=lambda pair: pair[0].progress.steps)
        if latest := self._logdir.checkpoint():
            latest.save(self._logdir.path / _DISCARDED)
            state = replace(state, config=latest.config)
        self._logdir.save_whole(state, kept.best())
        for other in self._all_kept():  # a later one has the liar's part in it too
            if (theirs := other.checkpoint()) and theirs.progress.steps > state.progress.steps:
                other.save_whole(state, kept.best())
        for _, used in found:
            shutil.rmtree(used.path, ignore_errors=True)
        say(f"went back to step {state.progress.steps}, before the first unchecked episode of that server", TROUBLE)
        return state

    def _kept(self, server: CheckedServer) -> Logdir:
        return self._folder(self._logdir.path / _FOLDER / hashlib.sha256(server.name.encode()).hexdigest()[:16])

    def _all_kept(self) -> list[Logdir]:
        return [self._folder(path) for path in (self._logdir.path / _FOLDER).iterdir()]

    def _folder(self, path: Path) -> Logdir:
        return Logdir(path, self._logdir.unchecked)
