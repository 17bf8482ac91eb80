"""A build cannot tell the launcher from the compiler, but by the size of its output."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from passopt.launcher.calls import speed_plan_path

SPEED_PLAN = Path(__file__).parents[2] / "formats/plan-2.json"
COMPILE = ("-Oz", "-c", "mix.c", "-o", "out")
LINK = ("-Oz", "-flto", "-fuse-ld=lld", "mix.o", "main.o", "-o", "out")
SPEED = ("-O2", "-c", "mix.c", "-o", "out")


def files(project):
    paths = (path for path in project.folder.rglob("*") if path.is_file())
    return {str(path.relative_to(project.folder)): path.read_bytes() for path in paths}


def effects(project, *words, **options):
    """What a command prints, returns and writes. Its files are removed again."""
    before, done = files(project), project.run(*words, check=False, **options)
    written = {name: content for name, content in files(project).items() if name not in before}
    for name in written:
        (project / name).unlink()
    return done.returncode, done.stdout, done.stderr, written


def wrapped(project, line):
    project.write("clang-wrapped", f'#!/bin/sh\n{line}\nexec clang-22 "$@"\n')
    (project / "clang-wrapped").chmod(0o755)
    return "./clang-wrapped"


def in_shell(line, *words):
    return ("sh", "-c", line, "sh", *words)


@pytest.mark.parametrize(
    ("flags", "hits"),
    [
        ("--write-user-dependencies -MP", 1),
        ("-MD -MF x.d -MT o/a$b.o", 1),
        ("-Wp,-MMD,x.d -Wp,-MT,goal -H", 1),
        ("--config=./dependencies.cfg", 1),
        ("--config=./entry.cfg", 0),
        ("-MJ entry.json -MD", 0),
        ("-serialize-diagnostics x.dia", 0),
    ],
)
def test_side_files_and_diagnostics_are_the_compilers_own_cold_and_warm(project, flags, hits):
    project.write("a.c", "static int unused;\nint x;")  # with no function, there is no search to wait for
    project.write("dependencies.cfg", "-MMD")
    project.write("entry.cfg", "-MJ entry.json")
    (project / "o").mkdir()
    words = ("clang-22", "-Oz", "-g", "-Wall", *flags.split(), "-c", "a.c", "-o", "o/a$b.o")
    expected = effects(project, *words)
    assert len(expected[3]) > 1 and "unused" in expected[2]
    for _ in ("cold", "warm"):
        assert effects(project, "passopt", "cc", *words) == expected
    assert project.stats()["cache_hits"] == hits


def test_a_command_that_must_run_as_typed_still_gains(project):
    words = ("clang-22", "-MJ", "entry.json", *COMPILE)
    plain, launched = (effects(project, *prefix, *words)[3] for prefix in ((), ("passopt", "cc")))
    assert launched["entry.json"] == plain["entry.json"] and len(launched["out"]) < len(plain["out"])


def test_a_link_that_gains_nothing_has_the_linkers_own_files_and_words(project):
    project.run("clang-22", "-O1", "-flto", "-c", "mix.c", "main.c")
    (project / "o ut").mkdir()
    words = ("clang-22", *LINK, "-Wl,-Map=x.map,--dependency-file=x.d,--print-gc-sections,--gc-sections", "-o./o ut/x")
    assert effects(project, "passopt", "cc", *words) == effects(project, *words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('"$@"', "-c a.c -o"),
        ('"$@"', "-c a.c -o missing/a.o"),
        ('"$@"', "-c a.c -Werror -MD"),
        ('"$@"', "-c a.c b.c -Lunused"),
        ('"$@" <&- >&- 2>&-', "-c a.c"),
        ('env --ignore-signal=CHLD "$@"', "-c a.c -Werror"),
        ('"$@" 2> /dev/full', "-c a.c"),
        ('ulimit -f 0; "$@" -fno-crash-diagnostics 2> /dev/null', "-c a.c"),
        ('mkdir gone; cd gone; rmdir ../gone; "$@"', "-c a.c"),
    ],
)
def test_odd_calls_end_as_the_compilers_do(project, line, words):
    project.write("a.c", "static int unused;\nint x;")
    project.write("b.c", "int y;")
    words = ("clang-22", "-Oz", "-Wall", *words.split())
    assert effects(project, *in_shell(line, "passopt", "cc", *words)) == effects(project, *in_shell(line, *words))


def test_a_terminal_gets_the_compilers_colours_and_a_pipe_gets_none(project):
    project.write("a.c", "static int unused;")
    words = ("clang-22", "-Oz", "-Wall", "-fdiagnostics-color=auto", "-c", "a.c")

    def on_terminal(*command):
        ours, theirs = os.openpty()
        environment = project.environment | {"TERM": "xterm", "NO_COLOR": ""}
        subprocess.run(command, cwd=project.folder, env=environment, stderr=theirs, check=True)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen:
            return screen.read(10_000)

    assert b"\x1b[" in (coloured := on_terminal(*words))
    assert on_terminal(project.passopt, "cc", *words) == coloured
    assert project.cc(*words).stderr == project.run(*words).stderr


def test_the_compiler_gets_the_builds_own_environment(project):
    plain, launched = (project.run("env", "-i", "A=1", *more, "/usr/bin/env") for more in ((), (project.passopt, "cc")))
    assert launched.stdout == plain.stdout


def test_a_compiler_that_dies_of_a_signal_takes_the_launcher_along(project):
    compiler = wrapped(project, 'case "$*" in *-###*|*-E*|--version) ;; *) kill -USR1 $$ ;; esac')
    assert project.cc(compiler, *COMPILE, check=False).returncode == -signal.SIGUSR1


@pytest.mark.parametrize(
    ("words", "name"), [(COMPILE, "KILL"), (COMPILE, "INT"), (LINK, "KILL"), (LINK, "HUP"), (SPEED, "TERM")]
)
def test_a_killed_call_leaves_no_output_and_dies_of_its_signal(project, words, name):
    project.run("clang-22", "-Oz", "-flto", "-c", "mix.c", "main.c")
    if words == SPEED:
        project.write(speed_plan_path(project / "mix.c"), SPEED_PLAN.read_bytes())
    midway = "-fdata-sections" if words == LINK else "-disable-llvm-passes"
    compiler = wrapped(project, f'case "$*" in *{midway}*) kill -{name} $PPID ;; esac')
    done = project.run("env", "--default-signal", "passopt", "cc", compiler, *words, check=False)
    assert (done.returncode, done.stderr) == (-signal.Signals[f"SIG{name}"], "")
    assert not (project / "out").exists()
    assert name == "KILL" or not list((project / "../tmp").iterdir())


def test_infer_leaves_no_scratch_after_a_hang_up(project):
    compiler = wrapped(project, 'case "$*" in *-disable-llvm-passes*) kill -HUP $PPID ;; esac')
    done = project.run("env", "--default-signal", "passopt", "infer", "mix.c", "--cc", compiler, check=False)
    assert done.returncode == -signal.SIGHUP and not list((project / "../tmp").iterdir())


def test_a_scratch_folder_that_cannot_be_written_fails_no_build(project):
    compiler = wrapped(project, 'case "$*" in *-###*) ;; */passopt-*) echo no space >&2; exit 1 ;; esac')
    assert effects(project, "passopt", "cc", compiler, *COMPILE) == effects(project, compiler, *COMPILE)


def test_no_module_on_pythonpath_stands_in_for_ours(project):
    for name in ("cli", "ppo", "env_service", "msgspec", "tempfile"):
        project.write(f"{name}.py", "open('ran', 'w')")
    project.cc("clang-22", *COMPILE, PYTHONPATH=f"{project.folder}:")
    project.run(sys.executable, "-m", "passopt", "train", "--help", PYTHONPATH=".")
    assert not (project / "ran").exists() and project.stats()["smaller"] == 1
