from pathlib import Path

import pytest

from passopt.errors import InputError
from ppo.config import SETTINGS, Config, read_settings


def test_a_file_saved_on_windows_reads_as_a_clean_one(tmp_path):
    path = tmp_path / "réglages 1.toml"
    path.write_bytes(b"\xef\xbb\xbfGamma = 1\r\nsecond-layer = 0\r\npipelines = ['adce,dse']\r\n")
    config = Config(**read_settings(path))
    assert (config.gamma, config.hidden_layers, config.pipelines) == (1.0, (256,), ("adce,dse",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gama = 0.9", "'gama' is not a setting: did you mean gamma"),
        ("gamma = 1.5", "gamma must be a number from 0 up to 1, not 1.5"),
        ("gamma = nan", "gamma must be a number"),
        ("epochs = 2.5", "epochs must be a whole number"),
        ("epochs = true", "epochs must be a whole number"),
        ("drop_share = 1", "below 1"),
        ("pipelines = 'adce'", "must be a list"),
        ("batch-size = 1\nbatch_size = 2", "batch_size twice"),
        ("gamma = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_settings(tmp_path / "config.toml")


def test_every_default_is_within_its_own_range():
    for name, setting in SETTINGS.items():
        assert setting.check(getattr(Config(), name)) == getattr(Config(), name)


def test_the_manual_lists_the_settings_as_they_are_declared():
    rows = (f"| `{s.name}` | {s.default} | {s.limits.description} | {s.range} |" for s in SETTINGS.values())
    table = "\n".join(("| setting | default | meaning | allowed |", "|---|---|---|---|", *rows))
    assert table in (Path(__file__).parents[2] / "docs/training.md").read_text()
