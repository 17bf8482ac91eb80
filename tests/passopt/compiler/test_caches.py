import shutil

from passopt.compiler.toolchain import identify


def test_a_link_to_ccache_on_the_path_is_not_taken_for_the_compiler(tmp_path, monkeypatch, needs):
    needs("ccache", "clang-22")
    (link := tmp_path / "clang-22").symlink_to(shutil.which("ccache"))
    real = shutil.which("clang-22")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert identify(str(link)).command == (real,)
