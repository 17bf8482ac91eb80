"""Errors that a user can mend. Each message is one line that names the cause."""

import os


def tell(message: str) -> None:
    """Print one line on standard error. That it is closed or full is no reason to fail."""
    try:
        os.write(2, f"passopt: {' '.join(message.splitlines())}\n".encode(errors="backslashreplace"))
    except OSError:
        return


def warn(message: str) -> None:
    tell(f"warning: {message}")


def tidy_python_warnings() -> None:
    """Make `warnings.warn` print one line, as `warn` does."""
    import warnings

    warnings.formatwarning = lambda message, *_, **__: f"passopt: warning: {message}\n"


class PassoptError(Exception):
    """The job could not be done."""


class InputError(PassoptError):
    """A source, IR, plan, policy, corpus or config file is missing or not usable."""


class LimitError(InputError):
    """The input is past a stated limit."""


class ToolchainError(PassoptError):
    """A compiler, library or package that the job needs is missing or does not work."""


class ServerError(PassoptError):
    """An environment server is not there, or refused the request."""


class CompileFailure(PassoptError):
    """LLVM gave no result for one job. `reason` is `crash`, `timeout`, `memory` or `error`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
