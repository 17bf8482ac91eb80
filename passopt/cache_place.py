"""Where the cache is, and who may look into it. A launcher loads this for every call, so it imports next to nothing."""

import os
import stat

_PRIVATE = 0o700


def home_folder() -> str:
    """Return the cache folder that the environment names, or else the default one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("PASSOPT_CACHE_DIR") or os.path.join(base, "passopt")


def make_cache_folder(folder: str) -> None:
    """Make sure that `folder` exists. It is private, unless the user made it and named it, or linked to it."""
    try:
        mode = os.lstat(folder).st_mode
    except FileNotFoundError:
        os.makedirs(folder, _PRIVATE, exist_ok=True)
        return
    is_default = not os.environ.get("PASSOPT_CACHE_DIR") and folder == home_folder()
    if is_default and stat.S_ISDIR(mode) and stat.S_IMODE(mode) != _PRIVATE:
        os.chmod(folder, _PRIVATE)
