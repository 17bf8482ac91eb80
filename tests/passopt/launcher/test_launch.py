"""Each build system, with only the compiler variable changed."""

import pytest

MAKEFILE = "program: mix.o main.o\n\t$(CC) $^ -o $@\nmain.o: CFLAGS = -O2\n"
SYSTEMS = {
    "make": ({"Makefile": MAKEFILE}, [["make", "-j2", "CC=passopt cc clang-22", "CFLAGS=-Oz"]], {}),
    "cmake": (
        {"CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(program mix.c main.c)"},
        [
            ["cmake", ".", "-DCMAKE_C_COMPILER_LAUNCHER=passopt;cc", "-DCMAKE_BUILD_TYPE=MinSizeRel"],
            ["cmake", "--build", "."],
        ],
        {"CC": "clang-22"},
    ),
    "meson": (
        {"meson.build": "project('p', 'c')\nexecutable('program', 'mix.c', 'main.c')"},
        [["meson", "setup", "build", "--buildtype=minsize"], ["ninja", "-C", "build"], ["cp", "build/program", "."]],
        {"CC": "passopt cc clang-22"},
    ),
    "autoconf": (
        {
            "configure.ac": "AC_INIT([p], [1])\nAC_PROG_CC\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n",
            "Makefile.in": f"CC = @CC@\nCFLAGS = @CFLAGS@\n{MAKEFILE}",
        },
        [["autoconf"], ["./configure", "CC=passopt cc clang-22", "CFLAGS=-Oz"], ["make"]],
        {},
    ),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_build_is_smaller_and_the_same_program(project, needs, system):
    needs(system, "ninja" if system == "meson" else "make")
    files, commands, variables = SYSTEMS[system]
    for name, text in files.items():
        project.write(name, text)
    for command in commands:
        project.run(*command, **variables)
    project.run("clang-22", "-Oz", "mix.c", "main.c", "-o", "plain")
    assert project.run("./program").stdout == project.run("./plain").stdout
    assert project.size("program") < project.size("plain")
    stats = project.stats()
    assert 1 <= stats["smaller"] <= stats["smaller"] + sum(stats["fallbacks"].values()) <= 2  # no probe is searched
