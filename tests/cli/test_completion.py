import subprocess

import pytest

from passopt import __version__


@pytest.fixture(scope="module")
def script(run_passopt):
    return run_passopt("completion", "bash").stdout


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("inf", "infer"), ("serve --tls-c", "--tls-cert"), ("infer --effort f", "fast"), ("infer rad", "radio.c")],
)
def test_bash_completes_commands_flags_choices_and_files(script, tmp_path, line, wanted):
    (tmp_path / "radio.c").touch()
    ask = f'COMP_WORDS=(passopt {line}); COMP_CWORD={len(line.split())}; _shtab_passopt; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == [wanted]


def test_the_version_is_printed(run_passopt):
    assert run_passopt("--version").stdout == f"passopt {__version__}\n"
