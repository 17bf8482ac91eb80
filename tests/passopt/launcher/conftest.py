import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from passopt.objects.object_file import read_object

# `rounds` is known to be 0 only after inlining, when clang no longer passes constants on. Any search does.
TWINS = """
#define TWIN(name) static __attribute__((noinline)) unsigned name(unsigned x, unsigned y) { \\
    while (y--) x = (x ^ x >> 7) * 2654435761u + (x << 3 | y) * 40503u; \\
    return x; }
TWIN(first) TWIN(second) TWIN(third) TWIN(fourth)
static __attribute__((noinline)) unsigned scramble(unsigned x, unsigned rounds) {
    return rounds ? first(x * 77 + 5, rounds) ^ second(x * 99 + 7, rounds) ^ third(x * 55 + 3, rounds) : x; }
static unsigned spread(const unsigned *ends) { return ends[1] - ends[0]; }
unsigned mix(unsigned x, unsigned y) {
    unsigned ends[] = {x, x};
    return scramble(first(x, y) + second(y, x & 7) + third(x + 1, y) + fourth(x, y + 2), spread(ends));
}
"""
MAIN = """
int printf(const char *, ...);
unsigned mix(unsigned, unsigned);
int main(int count, char **words) { printf("%u\\n", mix(count, count + 4)); }
"""


@dataclass
class Project:
    """A folder of a user's, with a cache of its own."""

    folder: Path
    environment: dict
    passopt: str

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def run(self, *words, check=True, cwd=".", input=None, **variables):
        options = {"cwd": self / cwd, "env": self.environment | variables, "input": input, "timeout": 600}
        if "/" not in str(words[0]) and not shutil.which(words[0], path=self.environment["PATH"]):
            pytest.skip(f"needs {words[0]}")
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def cc(self, *words, **options):
        return self.run(self.passopt, "cc", *words, **options)

    def stats(self):
        return json.loads(self.run(self.passopt, "stats", "--json").stdout)

    def read(self, name):
        return (self / name).read_bytes()

    def size(self, name):
        return read_object(self.read(name)).size


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, passopt_command, needs):
    needs("clang-22")
    bytecode = tmp_path_factory.mktemp("bytecode")

    def new():
        top = tmp_path_factory.mktemp("project")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("PASSOPT", "PYTHONDONT"))}
        environment |= {
            "PASSOPT_CACHE_DIR": str(top / "cache"),
            "PASSOPT_EFFORT": "fast",
            "PYTHONPYCACHEPREFIX": str(bytecode),
            "ZIG_GLOBAL_CACHE_DIR": str(top / "zig"),
            "TMPDIR": str(top / "tmp"),
            "PATH": f"{Path(passopt_command).parent}:{os.environ['PATH']}",
        }
        (top / "tmp").mkdir()
        project = Project(top / "work", environment, passopt_command)
        project.write("mix.c", TWINS)
        project.write("main.c", MAIN)
        return project

    return new


@pytest.fixture
def project(new_project):
    return new_project()
