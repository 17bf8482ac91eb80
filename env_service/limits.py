"""The limits on messages, which clients share, and on a server's work."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Self

from passopt.errors import InputError

MAX_MESSAGE_BYTES = 128 << 20
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
DEFAULT_EPISODE_LENGTH = 16
_LARGEST_LIMIT = 10**9


@dataclass(frozen=True)
class ServerLimits:
    """The most that a server takes. Past a limit it answers RESOURCE_EXHAUSTED."""

    episodes: int = 1024  # open at once
    idle_seconds: float = 600.0  # after which an episode expires
    episode_length: int = 10_000
    budget: int = 4096  # tries for each function
    functions: int = 200_000  # in one request
    nesting: int = 1000  # of brackets
    searches: int = 32  # running or waiting
    queued_megabytes: int = 1024  # of their requests together
    calls: int = 128  # of any kind but health checks, at once
    memory_megabytes: int = 4096  # of address space, for each compile worker and each run of the compiler
    file_megabytes: int = 1024  # of each file that the compiler writes
    drain_seconds: float = 30.0  # that calls in progress get after SIGTERM

    def with_settings(self, settings: Iterable[str]) -> Self:
        """Return these limits with the changes in `settings`, each of which is NAME=NUMBER."""
        names, limits = [field.name for field in fields(self)], self
        for setting in settings:
            name, _, number = setting.replace("-", "_").partition("=")
            if name not in names:
                raise InputError(f"unknown limit {name[:40]!r}: choose from {', '.join(names)}")
            if not (number.isascii() and number.isdigit() and len(number) < len(str(_LARGEST_LIMIT))):
                raise InputError(f"{name} must be a whole number below {_LARGEST_LIMIT:,}")
            limits = replace(limits, **{name: int(number)})
        return limits
