"""The way into the `passopt` command. It sees to it that no module of the user's stands in for one of ours."""

import os
import sys


def main() -> int:
    """Run the command, with the folders of PYTHONPATH searched last: `cli` and `ppo` are common names."""
    named = os.environ.get("PYTHONPATH")
    users = {*map(os.path.abspath, named.split(os.pathsep) if named else ()), *sys.path[: not sys.flags.safe_path]}
    users.discard(os.path.dirname(os.path.dirname(__file__)))
    sys.path.sort(key=users.__contains__)
    from cli.main import main as run

    return run()


if __name__ == "__main__":
    sys.exit(main())
