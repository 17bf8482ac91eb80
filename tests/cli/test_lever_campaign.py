import json

import pytest

from cli.main import main
from passopt.corpus.targets import TARGETS
from passopt.difftest.lever_trial import LTO_PERIOD


@pytest.mark.parametrize(("engine", "seed", "programs"), [("libllvm", LTO_PERIOD - 20, 20), ("llvmlite", 0, 10)])
def test_programs_that_passopt_changes_do_what_their_baselines_do(engine, seed, programs, request, tmp_path, capsys):
    needs = request.getfixturevalue("needs")
    needs(
        "qemu-x86_64",
        "qemu-aarch64",
        "qemu-arm",
        "qemu-riscv32",
        "/usr/include/newlib",
        "node",
        "/usr/include/wasm32-wasi",
    )
    if engine == "libllvm":
        needs(f"ld.lld-{request.getfixturevalue('toolchain').compiler.major}")
    words = f"difftest --engine {engine} --seed {seed} --lever-programs {programs} --jobs 1 --json -o".split()
    status = main([*words, str(tmp_path)])
    report = json.loads(capsys.readouterr().out)
    assert (report["mismatches"], status) == ([], 0)
    assert report["programs"] == dict.fromkeys(TARGETS, programs // len(TARGETS))
    assert report["builds"].keys() == {"policy", "replayed", *["LTO"] * (engine == "libllvm")}
    assert engine != "libllvm" or {"site", "frame"} <= report["levers"].keys()
