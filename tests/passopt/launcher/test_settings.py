import os

import pytest

from passopt.driver.settings import load_settings
from passopt.errors import InputError
from passopt.launcher.plans import digest_of
from passopt.launcher.results import result_key
from passopt.plans.exclusions import FunctionPatterns

# Passes gain here even after all of the compiler's own.
PARTITION = """(int *p, int n) {
    int pivot = p[n / 2], i = 0, j = n - 1;
    while (i <= j) {
        while (p[i] < pivot) i++;
        while (p[j] > pivot) j--;
        if (i <= j) { int kept = p[i]; p[i++] = p[j]; p[j--] = kept; }
    }
    return i;
}"""
CONFIG = """budget = 5
policy = "ma politique é"
[exclude]
files = ["crypto/", "*_isr.c"]
functions = ["aes::encrypt", "delay_*", "wait"]
"""


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    return project


def test_a_file_with_a_bom_and_crlf_means_the_same(here):
    here.write("passopt.toml", CONFIG)
    clean = load_settings("mix.c")
    here.write("passopt.toml", "\ufeff" + CONFIG.replace("\n", "\r\n"))
    assert load_settings("mix.c") == clean
    here.write("passopt.toml", f'effort = "Default"\n{CONFIG}')
    assert load_settings("mix.c") == clean
    assert (clean.config.budget, clean.config.policy) == (5, str(here / "ma politique é"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("efort = 'max'", "unknown key efort"),
        ("[exclude]\nfunction = []", "unknown key exclude.function"),
        ("effort = 'most'", "effort: choose fast, default or max"),
        ("[exclude]\nfiles = 'a.c'", "exclude.files: expected array"),
        ("budget = 0", "bad value for budget"),
        ("effort = max", "line 1"),
    ],
)
def test_a_mistake_is_named(here, text, message):
    here.write("passopt.toml", text)
    with pytest.raises(InputError, match=f"passopt.toml.*{message}"):
        load_settings()


def test_a_broken_file_stops_the_build_with_one_line(project):
    project.write("passopt.toml", "[exclud]")
    done = project.cc("clang-22", "-Oz", "-c", "mix.c", check=False)
    assert (done.returncode, done.stderr) == (1, f"passopt: {project / 'passopt.toml'}: unknown key exclud\n")
    assert not (project / "mix.o").exists()


def test_the_environment_wins(here, monkeypatch):
    here.write("passopt.toml", CONFIG)
    monkeypatch.setenv("PASSOPT_EFFORT", "MAX")
    config = load_settings().config
    assert (config.effort, config.budget, config.exclude.files) == ("max", None, ("crypto/", "*_isr.c"))
    assert config.keep_speed is None
    here.write("passopt.toml", "keep_speed = true")
    assert load_settings().config.keep_speed is True
    monkeypatch.setenv("PASSOPT_KEEP_SPEED", "0")
    assert load_settings().config.keep_speed is False
    monkeypatch.setenv("PASSOPT_BUDGET", "many")
    with pytest.raises(InputError, match="PASSOPT_BUDGET"):
        load_settings()


def test_the_exclusions_beside_the_source_hold_in_another_build_folder(here, monkeypatch):
    here.write("library/passopt.toml", CONFIG)
    here.write("build/passopt.toml", "budget = 9")
    monkeypatch.chdir(here / "build")
    names = ("crypto/aes/core.c", "drivers/uart_isr.c", "drivers/crypto.c")
    found = [load_settings(f"../library/{name}") for name in names]
    assert [settings.source_excluded for settings in found] == [True, True, False]
    assert found[2].config.budget == 9
    excluded = FunctionPatterns(found[2].config.exclude.functions)
    assert all(map(excluded, ("delay_us", "_ZN3aes7encryptEPh", "_Z4waitIiEvT_", "_ZN12_GLOBAL__N_14waitEv")))
    assert not any(map(excluded, ("_ZN3aes7decryptEPh", "await", "wait_more")))


def test_excluded_code_is_the_compilers_own(project):
    def body(name):
        return project.run("llvm-objdump-22", "-d", "--disassemble-symbols=third", name).stdout.partition("<third>:")[2]

    project.write("mix.c", f"int third{PARTITION} int fourth{PARTITION}")
    words = ("clang-22", "-Oz", "-ffunction-sections", "-c", "mix.c")
    project.run(*words, "-o", "plain.o")
    project.write("passopt.toml", "exclude.functions = ['thi*']")
    project.cc(*words, PASSOPT_EFFORT="default")
    assert body("mix.o") == body("plain.o") != ""
    assert project.size("mix.o") < project.size("plain.o")
    project.write("passopt.toml", "exclude.files = ['mix.c']")
    project.cc(*words)
    assert project.read("mix.o") == project.read("plain.o")


def test_a_missing_policy_or_library_leaves_the_compilers_object(project):
    project.run("clang-22", "-Oz", "-c", "mix.c", "-o", "plain.o")
    assert "no policy" in project.cc("clang-22", "-Oz", "-c", "mix.c", PASSOPT_POLICY="absent").stderr
    assert project.read("mix.o") == project.read("plain.o")
    project.cc("clang-22", "-Oz", "-c", "mix.c", PASSOPT_LIBLLVM="absent.so")
    assert project.read("mix.o") == project.read("plain.o")
    assert [reason[:11] for reason in project.stats()["fallbacks"]] == ["there is no", "cannot load"]


def test_a_path_is_matched_as_written_and_as_resolved(here):
    here.write("vendor/tiny/aes.c", "")
    (here / "crypto").symlink_to("vendor/tiny")
    for pattern in ("crypto/*.c", "crypto/", "tiny"):
        here.write("passopt.toml", f"exclude.files = ['{pattern}']")
        assert load_settings("crypto/aes.c").source_excluded


def test_an_exclusion_that_can_match_nothing_is_named(project):
    project.write("passopt.toml", "[exclude]\nfiles = ['main.c', 'mian.c']\nfunctions = ['elsewhere', 'mix.c']")
    said = project.cc("clang-22", "-Oz", "-c", "mix.c").stderr.splitlines()
    assert [line.partition("exclusion ")[2] for line in said] == ["'mix.c' matches nothing", "'mian.c' matches nothing"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")
def test_another_users_file_can_only_exclude(here, monkeypatch, capfd):
    monkeypatch.delenv("SUDO_UID", raising=False)
    here.write("passopt.toml", "budget = 3\nexclude.functions = ['mine']")
    here.write("shared/passopt.toml", "no_secrets = true\nlibllvm = 'a.so'\nexclude.functions = ['theirs']")
    os.chown(here / "shared/passopt.toml", 4321, 4321)
    monkeypatch.chdir(here / "shared")
    config = load_settings("a.c").config
    assert (config.budget, config.no_secrets, config.libllvm) == (3, False, "")
    assert config.exclude.functions == ("theirs", "mine")
    (line,) = capfd.readouterr().err.splitlines()
    monkeypatch.setenv(*line.rpartition(" set ")[2].split("="))
    assert load_settings("a.c").config.no_secrets and not capfd.readouterr().err
    monkeypatch.delenv("PASSOPT_SAFE_DIRECTORIES")
    here.write("shared/passopt.toml", "[")
    assert load_settings("a.c").source_excluded


def test_the_shipped_policy_and_the_controls_are_words_and_each_has_results_of_its_own(here, monkeypatch):
    keys = set()
    for name in ("shipped", "random", "fixed", "./fixed"):
        here.write("passopt.toml", f'policy = "{name}"')
        config = load_settings().config
        assert config.policy == (str(here / "fixed") if name == "./fixed" else name)
        with monkeypatch.context() as patch:
            patch.setenv("PASSOPT_POLICY", name)
            here.write("passopt.toml", "")
            assert load_settings().config == config
        keys.add(result_key(config))
    assert len(keys) == 4


def test_a_result_without_secrets_is_not_reused_with_them(here):
    configs = []
    for text in ("", "no_secrets = true"):
        here.write("passopt.toml", text)
        configs.append(load_settings().config)
    assert len({result_key(each) for each in configs}) == len({digest_of(b"", "", each) for each in configs}) == 2
