"""Where `tune` leaves a source's plan, and `passopt cc` looks for it. A launcher loads this for every -O2 call."""

import os


def speed_plan_path(source: str | os.PathLike[str]) -> str:
    """Beside the source, so that a build finds it from any folder and it travels with the code."""
    folder, name = os.path.split(os.path.realpath(source))
    return os.path.join(folder, "passopt-plans", f"{name}.speed.json")
