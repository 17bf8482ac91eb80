import random
import subprocess

import pytest

from passopt.compiler.expansion import jobs_in
from passopt.compiler.response_files import with_response_files
from passopt.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_are_split_as_clang_splits_them(toolchain, tmp_path, encoding):
    rng, files = random.Random(encoding), [f"@{number}.rsp" for number in range(60)]
    for name in files:
        pieces = rng.choices(["a", "é", "#", "\\", "\\\\", '"', "'", "\f", " -Ib", "\t-Ic", "\r\n-Id"], k=12)
        (tmp_path / name[1:]).write_bytes("".join(["-Ia", *pieces]).encode(encoding))

    def expanded(words):
        command = [*toolchain.compiler.command, *words, "-###", "-c", "-xc", "/dev/null"]
        return jobs_in(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr)

    assert expanded(with_response_files(files, tmp_path)) == expanded(files) != ()


def test_other_quoting_rules_are_refused(tmp_path):
    (tmp_path / "a.rsp").write_text("-DA")
    with pytest.raises(InputError, match="rsp-quoting"):
        with_response_files(["--rsp-quoting=windows", "@a.rsp"], tmp_path)
