"""Keeping cargo's idea of what is fresh right, though it does not know that a wrapper may change a program.

cargo builds a crate again when a variable that its dependency file lists has changed, so the wrapper lists one of ours.
A crate that plain cargo built lists none. `passopt cargo` deletes cargo's own record of that one, and never a product.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

SETTINGS = "PASSOPT_CARGO"  # a digest of all that steers a search
LINE_TABLES = "PASSOPT_CARGO_LINE_TABLES"  # set while there are exclusions, which need them of every crate
SEEN = "PASSOPT_CARGO_SEEN"  # never set: plain cargo would have built the same

_RECORD_FOLDERS = (".fingerprint/*", "build/*/*/fingerprint")  # in cargo's two layouts


def depend_on(variable: str, dependency_file: Path) -> None:
    """Make the crate that rustc has just built depend on the present value of `variable`."""
    value = os.environ.get(variable)
    with dependency_file.open("a", encoding="utf-8") as file:
        file.write(f"\n# env-dep:{variable}{'' if value is None else f'={value}'}\n")


def sources_listed_in(folders: Iterable[Path]) -> set[Path]:
    """Return the Rust sources that the dependency files in `folders` name. Each has an empty rule there."""
    files = (file for folder in folders for file in folder.glob("*.d"))
    lines = (line for file in files for line in os.fsdecode(file.read_bytes()).splitlines())
    return {Path(line[:-1].replace("\\ ", " ")).absolute() for line in lines if line.endswith(".rs:")}


def forget_plain_builds(folders: Iterable[Path], profile: str, crates: Iterable[str]) -> None:
    """Have cargo rebuild the `crates` of a profile's folder that were built without us. They are such as `bin-*`."""
    patterns = [
        f"{target}{profile}/{records}/dep-{crate}"
        for crate in crates
        for target in ("", "*/")
        for records in _RECORD_FOLDERS
    ]
    for record in (path for folder in folders for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            if SETTINGS.encode() not in record.read_bytes():  # each of our variables starts with it
                record.unlink()
