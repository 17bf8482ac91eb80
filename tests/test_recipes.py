import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from passopt.objects.object_file import read_object

ROOT = Path(__file__).parents[1]
NEWLIB = "/usr/lib/arm-none-eabi/newlib"
BUILT = shutil.ignore_patterns("build", "*.o", "*.elf")  # by someone who has followed a recipe in the checkout


def recipe(heading):
    """The commands that docs/recipes.md shows under a heading. The last one runs the image, and ends in its name."""
    block = re.search(rf"^## {heading}\n.*?```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
    return [shlex.split(line) for line in block[1].splitlines()]


@pytest.mark.parametrize(
    ("heading", "tools"), [("Make", ["make"]), ("CMake", ["cmake", "make"]), ("Meson", ["meson", "ninja"])]
)
def test_a_recipe_gives_a_smaller_firmware_that_prints_the_same(
    heading, tools, needs, toolchain, passopt_command, tmp_path
):
    llvm = Path(toolchain.compiler.command[0]).resolve().parent
    needs(*tools, "qemu-system-arm", NEWLIB, llvm / "clang", llvm / "ld.lld")
    path = os.pathsep.join([str(Path(passopt_command).parent), str(llvm), os.environ["PATH"]])
    environment = {"PATH": path, "CC_FOR_BUILD": "clang"}  # or Meson would start a server for any sccache that it finds
    commands = recipe(heading)

    def follow(name, **variables):
        folder = shutil.copytree(ROOT / "examples/firmware", tmp_path / name, ignore=BUILT)
        options = {"cwd": folder, "env": os.environ | environment | variables, "stdin": subprocess.DEVNULL}
        for command in commands:
            done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
            assert done.returncode == 0, done.stdout + done.stderr
        return read_object((folder / commands[-1][-1]).read_bytes()).size, done.stdout

    plain_size, expected = follow("plain", PASSOPT_DISABLE="1")
    size, printed = follow("passopt", PASSOPT_EFFORT="fast")
    assert "readings, CRC" in printed and printed == expected
    assert size < plain_size
