import os

import pytest

from passopt.engines.pool import available_cores
from passopt.launcher.links.cores import free_cores


@pytest.mark.parametrize("style", ["pipe", "fifo"])
@pytest.mark.parametrize("tokens", [b"", b"+-"])
def test_a_link_holds_makes_free_tokens_and_gives_them_back(tmp_path, monkeypatch, style, tokens):
    if style == "fifo":
        os.mkfifo(path := tmp_path / "job server")
        reading = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        writing, named = os.open(path, os.O_WRONLY), f"fifo:{path}".replace(" ", "\\ ")
    else:
        reading, writing = os.pipe2(0)
        named = f"{reading},{writing}"
    monkeypatch.setenv("MAKEFLAGS", f" -j3 --jobserver-auth={named}")
    os.write(writing, tokens)
    with free_cores() as cores:
        assert cores == min(1 + len(tokens), available_cores())
    os.close(writing)
    assert sorted(os.read(reading, 10)) == sorted(tokens)
    os.close(reading)


def test_a_file_that_has_taken_the_numbers_of_makes_pipe_is_not_read(tmp_path, monkeypatch):
    (path := tmp_path / "log").write_bytes(b"text")
    with path.open("r+b") as file:
        os.set_inheritable(file.fileno(), True)
        monkeypatch.setenv("MAKEFLAGS", f" -j1 --jobserver-auth={file.fileno()},{file.fileno()}")
        with free_cores() as cores:
            assert cores == 1
