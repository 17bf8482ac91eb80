import subprocess

import pytest

from cli.main import main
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


def test_an_error_that_quotes_much_text_stays_short(run_passopt, tmp_path):
    (tmp_path / "passopt.toml").write_text("k" * 50_000 + " = 1")
    (tmp_path / "a.c").touch()
    refused = run_passopt("cc", "clang", "-Oz", "-c", "a.c", cwd=tmp_path)
    assert refused.returncode == 1 and "unknown key" in refused.stderr and len(refused.stderr) < 1000


def test_the_version_is_printed(run_passopt):
    assert run_passopt("--version").stdout == f"passopt {__version__}\n"


@pytest.mark.parametrize(("words", "status"), [(["doctor"], 1), (["cc", "sh", "-c", "exit 7"], 7)])
def test_another_system_is_named_in_one_line_and_a_build_goes_on(monkeypatch, capsys, words, status):
    monkeypatch.setattr("sys.platform", "darwin")
    assert main(words) == status
    assert capsys.readouterr().err == "passopt: it runs on Linux only, and this is darwin\n"
