"""A compiler command as clang's driver expands it, after config files, response files, aliases and the environment."""

import os
import re
from dataclasses import dataclass
from itertools import pairwise

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"', re.DOTALL)
_JOB = re.compile(rf"^(?: {_QUOTED.pattern})+$", re.MULTILINE | re.DOTALL)
# The driver has many spellings for each side file, and the front end has one.
_SIDE_FILES = frozenset(
    """-dependency-file -dependency-dot -header-include-file -serialize-diagnostic-file -diagnostic-log-file
    -opt-record-file -ftime-trace= -stats-file=""".split()
)
# The driver writes this file itself, so no expanded command shows it. The last one named counts.
NO_DATABASE_ENTRY = ("-MJ", os.devnull)


def jobs_in(listing: bytes) -> tuple[tuple[str, ...], ...]:
    """Return the words of each command in what `clang -###` prints."""
    return tuple(
        tuple(re.sub(r"\\(.)", r"\1", word) for word in _QUOTED.findall(job[0]))
        for job in _JOB.finditer(os.fsdecode(listing))
    )


@dataclass(frozen=True)
class Expansion:
    """The commands that the driver would run for one compilation."""

    jobs: tuple[tuple[str, ...], ...]
    wrapped: bool  # the compiler is a script or another program in front of clang

    @property
    def front_ends(self) -> list[tuple[str, ...]]:
        return [job for job in self.jobs if job[1:2] == ("-cc1",)]

    @property
    def words(self) -> tuple[str, ...]:
        """The arguments of every `-cc1` command. A plain compilation has one."""
        return tuple(word for job in self.front_ends for word in job[2:])

    def values(self, option: str) -> list[str]:
        """Return each value of `option`, which ends in `=` if its value is joined to it."""
        if option.endswith("="):
            return [word.removeprefix(option) for word in self.words if word.startswith(option)]
        return [value for word, value in pairwise(self.words) if word == option]

    @property
    def muting_flags(self) -> tuple[str, ...]:
        """Flags that, after the user's own, keep a run of the compiler from writing over their side files."""
        flags = ["-save-temps=obj"] if self.values("-save-temps=") else []
        if not any(os.path.basename(job[0]) == "zig" for job in self.jobs):  # with -MJ, zig cc writes no bitcode
            flags += NO_DATABASE_ENTRY
        if self.values("-dependency-file"):  # it needs a target, which the driver gives for source alone
            flags += ["-Xclang", "-MT", "-Xclang", os.devnull]
        for option in sorted(filter(self.values, _SIDE_FILES)):
            words = [option + os.devnull] if option.endswith("=") else [option, os.devnull]
            flags += [each for word in words for each in ("-Xclang", word)]
        return tuple(flags)
