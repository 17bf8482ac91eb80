import json
import subprocess


def test_doctor_finds_both_engines_the_default_and_rusts_llvm(run_passopt, toolchain, needs):
    found = json.loads(run_passopt("doctor", "--json").stdout)
    working = {each["compiler"]: each["engine"] for each in found["compilers"] if not each["problem"]}
    assert working[found["default"]] == "libllvm"
    assert found["default"] == toolchain.compiler.command[0]
    assert "llvmlite" in working.values()
    assert all(each["gain"] > 0 for each in found["compilers"] if not each["problem"])
    assert f"LLVM version: {found['rust']['llvm']}" in subprocess.check_output([needs("rustc"), "-vV"], text=True)


def test_with_no_clang_doctor_says_what_to_install(run_passopt, tmp_path):
    done = run_passopt("doctor", env={"PATH": str(tmp_path)})
    assert done.returncode == 0
    assert "llvmlite engine" in done.stdout
    assert "libllvm engine" not in done.stdout
    assert "apt install clang-22" in done.stdout


def test_a_library_that_does_not_load_is_reported(run_passopt, toolchain, tmp_path):
    broken = tmp_path / "libLLVM.so"
    broken.write_text("not a library")
    done = run_passopt("doctor", "--json", "--cc", *toolchain.compiler.command, env={"PASSOPT_LIBLLVM": str(broken)})
    assert str(broken) in json.loads(done.stdout)["compilers"][0]["problem"]


def test_a_compiler_that_compiles_but_cannot_finish_a_search_is_not_said_to_work(run_passopt, toolchain, tmp_path):
    script, (clang,) = tmp_path / "clang", toolchain.compiler.command
    script.write_text(f'#!/bin/sh\ncase "$*" in *.bc\\ *) exit 1;; esac\nexec {clang} "$@"\n')  # it takes no bitcode
    script.chmod(0o755)
    assert f"fails  {script}" in run_passopt("doctor", "--cc", script).stdout
