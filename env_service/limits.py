"""What a server takes. Past these it refuses, with RESOURCE_EXHAUSTED."""

from dataclasses import dataclass

MAX_MESSAGE_BYTES = 128 << 20
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
DEFAULT_EPISODE_LENGTH = 16


@dataclass(frozen=True)
class ServerLimits:
    episodes: int = 1024  # open at once
    idle_seconds: float = 600.0  # after which an episode expires
    episode_length: int = 10_000
    budget: int = 4096  # tries for each function
    searches: int = 32  # running or waiting
    calls: int = 128  # of any kind, at once
    drain_seconds: float = 30.0  # that calls in progress get after SIGTERM
