"""A run's folder: its checkpoint, its latest and best policies, and its TensorBoard events."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from passopt.errors import InputError
from passopt.policy.network import RUN_POLICIES, SPEC_FILE, Policy, load_policy
from passopt.storage import remove_partial_files
from ppo.checkpoint import Checkpoint, load_checkpoint

_BEST, _LATEST = RUN_POLICIES


def exported(checkpoint: Checkpoint) -> Policy:
    """The checkpoint's policy, with a note of how it was made."""
    progress = checkpoint.progress
    counts = {"steps": progress.steps, "updates": progress.updates, "episodes": progress.episodes}
    details = msgspec.to_builtins({"config": checkpoint.config, "origin": checkpoint.origin})
    return replace(checkpoint.policy, training={"method": checkpoint.config.algorithm} | counts | details)


@dataclass(frozen=True)
class Logdir:
    path: Path
    unchecked: bool = False  # lets in passes from outside the catalogue

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoint.npz"

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint.exists()

    def checkpoint(self) -> Checkpoint | None:
        return load_checkpoint(self._checkpoint, self.unchecked) if self.has_checkpoint else None

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self._checkpoint)
        exported(checkpoint).save(self.path / _LATEST)

    def save_whole(self, checkpoint: Checkpoint, best: Policy | None) -> None:
        """Make the folder hold this state and this best policy, or none. The checkpoint is written last."""
        exported(checkpoint).save(self.path / _LATEST)
        if best:
            self.save_best(best)
        else:
            shutil.rmtree(self.path / _BEST, ignore_errors=True)
        checkpoint.save(self._checkpoint)

    def best(self) -> Policy | None:
        folder = self.path / _BEST
        return load_policy(folder, self.unchecked) if (folder / SPEC_FILE).exists() else None

    def save_best(self, policy: Policy) -> None:
        policy.save(self.path / _BEST)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For one trainer. If it made the folder and then wrote nothing, the folder goes again."""
        lock = FileLock(self.path / "train.lock", blocking=False)
        try:
            is_new = not self.path.exists()
            self._refuse_a_strangers_policy()
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another passopt train is using {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error
        try:
            for name in ("", *RUN_POLICIES):
                remove_partial_files(self.path / name)
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def _refuse_a_strangers_policy(self) -> None:
        names = ("",) if self.has_checkpoint else ("", *RUN_POLICIES)
        if any((self.path / name / SPEC_FILE).exists() for name in names):
            raise InputError(
                f"{self.path} holds a policy but no run to resume: train in another folder, with --init {self.path}"
            )
