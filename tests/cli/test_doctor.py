import json


def test_doctor_finds_both_engines_and_the_default(run_passopt, toolchain):
    found = json.loads(run_passopt("doctor", "--json").stdout)
    working = {each["compiler"]: each["engine"] for each in found["compilers"] if not each["problem"]}
    assert working[found["default"]] == "libllvm"
    assert found["default"] == toolchain.compiler.command[0]
    assert "llvmlite" in working.values()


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
