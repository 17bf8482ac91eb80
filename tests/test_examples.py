import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
STB_IMAGE = Path("/usr/include/stb/stb_image.h")
# All that PNG and JPEG need, at half the compile time of every format.
STB_FLAGS = ("-x", "c", "-DSTB_IMAGE_IMPLEMENTATION", "-DSTBI_ONLY_PNG", "-DSTBI_ONLY_JPEG")


@pytest.fixture
def link(toolchain, tmp_path):
    def link(*words):
        subprocess.run([*toolchain.compiler.command, *words, "-o", tmp_path / "program"], check=True)
        return tmp_path / "program"

    return link


@pytest.fixture
def infer(run_passopt, tmp_path):
    """Writes out.o. With `embedded`, there is no compiler on the PATH."""

    def infer(source, *flags, embedded):
        words = ["infer", source, "-o", tmp_path / "out.o", "--effort", "fast", "--json", "--", *flags]
        done = run_passopt(*words, env={"PATH": str(tmp_path)} if embedded else {})
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert found["engine"] == ("llvmlite" if embedded else "libllvm")
        assert found["tries"] > 0
        return found

    return infer


@pytest.fixture(scope="module")
def decoded(toolchain, tmp_path_factory):
    """Images, and the pixels that the compiler's own stb_image gets from each."""
    if not STB_IMAGE.exists():
        pytest.skip("needs libstb-dev")
    folder = tmp_path_factory.mktemp("images")
    bands = (
        Image.effect_mandelbrot((83, 61), (-2, -1, 1, 1), 60),
        Image.linear_gradient("L"),
        Image.radial_gradient("L"),
    )
    picture = Image.merge("RGB", [band.resize((83, 61)) for band in bands])
    picture.save(folder / "rgb.png")
    picture.quantize(16).save(folder / "palette.png")
    picture.convert("LA").save(folder / "grey.png")
    picture.save(folder / "subsampled.jpg", subsampling=2)
    picture.save(folder / "progressive.jpg", progressive=True, subsampling=0)
    images, program = sorted(folder.iterdir()), folder / "baseline"
    subprocess.run(
        [*toolchain.compiler.command, "-Oz", *STB_FLAGS, EXAMPLES / "decode_image.c", "-lm", "-o", program], check=True
    )
    pixels = {image: subprocess.check_output([program, image]) for image in images}
    assert pixels[folder / "rgb.png"].endswith(picture.tobytes())
    return pixels


@pytest.mark.parametrize("embedded", [False, True], ids=["libllvm", "llvmlite"])
def test_stb_image_shrinks_and_decodes_to_the_same_pixels(decoded, infer, link, tmp_path, embedded):
    assert infer(STB_IMAGE, *STB_FLAGS, embedded=embedded)["gain"] > 0
    program = link(EXAMPLES / "decode_image.c", tmp_path / "out.o", "-lm")
    assert {image: subprocess.check_output([program, image]) for image in decoded} == decoded


def test_the_logger_needs_no_compiler_and_no_system_header(infer, link, tmp_path):
    infer(EXAMPLES / "logger.c", "-nostdlibinc", embedded=True)
    ours, theirs = (
        subprocess.check_output([link(EXAMPLES / "logger_main.c", part)])
        for part in (tmp_path / "out.o", EXAMPLES / "logger.c")
    )
    assert ours == theirs


def test_cxx_with_exceptions_needs_no_compiler_on_the_path(infer, link, tmp_path):
    (tmp_path / "a.cpp").write_text(
        "#include <cstdio>\n#include <vector>\n"
        "int main(int count, char **) { std::vector<int> all(3, count); all.push_back(7);"
        ' try { all.at(9 * count); } catch (const std::exception &) { std::printf("caught %d", all.back()); } }'
    )
    infer(tmp_path / "a.cpp", embedded=True)
    assert subprocess.check_output([link(tmp_path / "out.o", "-lstdc++")]) == b"caught 7"


def test_a_module_built_with_llvmlite_links_and_runs(link, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "llvmlite_module.py", tmp_path / "sums.o"], check=True)
    (tmp_path / "main.c").write_text(
        "int printf(const char *, ...); long sum_of_squares(long), sum_of_cubes(long), sum_of_fourths(long);"
        'int main(void) { printf("%ld %ld %ld", sum_of_squares(10), sum_of_cubes(10), sum_of_fourths(10)); }'
    )
    assert subprocess.check_output([link(tmp_path / "main.c", tmp_path / "sums.o")]) == b"385 3025 25333"


def test_an_agent_trains_in_the_environment_and_drives_a_search(tmp_path):
    (source := tmp_path / "a.c").write_text(
        "int sum(int *p, int n, int k) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * (k + 3); return s; }"
    )
    printed = subprocess.check_output([sys.executable, EXAMPLES / "train_agent.py", source, source, "3"], text=True)
    sizes = {name: (int(before), int(after)) for name, before, after in re.findall(r"(\w+): (\d+) -> (\d+)", printed)}
    assert list(sizes) == ["agent", "random", "shipped"] and sizes["agent"][1] < sizes["agent"][0]


def test_bitcode_from_rustc_links_and_runs(toolchain, passopt_command, needs, tmp_path):
    rustc = needs("rustc", "cc", "size")
    version = subprocess.check_output([rustc, "-vV"], text=True)
    if not 19 <= int(re.search(r"LLVM version: (\d+)", version)[1]) <= toolchain.compiler.major:
        pytest.skip("needs a rustc whose LLVM is from 19 to clang's")
    environment = os.environ | {"PATH": f"{Path(passopt_command).parent}:{os.environ['PATH']}"}
    subprocess.run([EXAMPLES / "rust/build", tmp_path, "--effort", "fast"], check=True, env=environment)
    for program in ("words", "words-rustc"):
        assert subprocess.check_output([tmp_path / program, "the café, THE end; the"]) == b"the: 3\n"
