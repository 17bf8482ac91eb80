"""Which objective each advisor serves. The command line needs this, so it imports nothing."""

ADVISED = {"function": "size", "inlining": "size", "unit": "size", "file": "speed"}


def served_objective(name: str) -> str:
    """Return `size` or `speed` for an objective or an advisor."""
    return ADVISED.get(name, name)
