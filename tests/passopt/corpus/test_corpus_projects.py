import hashlib
import http.server
import io
import shutil
import subprocess
import sys
import tarfile
import threading
from contextlib import ExitStack

import pytest

from passopt.corpus import fetch, targets
from passopt.corpus.projects import PROJECTS, SPLITS, source_files
from passopt.errors import InputError, ToolchainError

BY_NAME = {project.name: project for project in PROJECTS}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a source distribution with the given files on an index that is a local folder."""
    page = tmp_path / "index" / "demo"
    page.mkdir(parents=True)
    monkeypatch.setenv("PIP_INDEX_URL", page.parent.as_uri())
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path))

    def publish(files):
        archive = page / "demo-1.0.tar.gz"
        with tarfile.open(archive, "w:gz") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        (page / "index.html").write_text('<a href="demo-1.0.1.tar.gz"></a><a href="demo-1.0.tar.gz#sha256=0"></a>')
        return fetch.Sdist("demo", "1.0", hashlib.sha256(archive.read_bytes()).hexdigest())

    return publish


def test_a_distribution_is_fetched_once_and_its_setup_never_runs(publish, tmp_path):
    sdist = publish({"demo-1.0/a.c": b"int a;", "demo-1.0/setup.py": b"raise SystemExit(1)"})
    folder = fetch.fetch(sdist)
    shutil.rmtree(tmp_path / "index")
    assert fetch.fetch(sdist) == folder and folder.parent == tmp_path / "sources"
    assert (folder / "a.c").read_bytes() == b"int a;"


@pytest.mark.parametrize("link", ["{index}/files", "/moved", "{other}/files"])
def test_the_indexs_login_goes_to_its_own_host_and_to_no_other(publish, tmp_path, monkeypatch, link):
    sdist, logins, hosts = publish({"demo-1.0/a.c": b""}), {}, {}

    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.setdefault(self.headers["Host"], set()).add(self.headers["Authorization"])
            self.send_response(302 if self.path.startswith("/moved") else 200)
            self.send_header("Location", "/files/demo-1.0.tar.gz")
            self.end_headers()
            if self.path.startswith("/simple"):
                self.wfile.write(f'<a href="{link.format(**hosts)}/demo-1.0.tar.gz"></a>'.encode())
            elif self.path.startswith("/files"):
                self.wfile.write((tmp_path / "index/demo/demo-1.0.tar.gz").read_bytes())

    with ExitStack() as stack:
        for name in ("index", "other"):
            server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Index))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            hosts[name] = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PIP_INDEX_URL", f"{hosts['index'].replace('//', '//me:p%40ss@')}/simple")
        assert (fetch.fetch(sdist) / "a.c").exists()
    assert list(logins.values()) == [{"Basic bWU6cEBzcw=="}, *[{None}] * ("other" in link)]


def test_a_distribution_with_another_hash_is_refused(publish, tmp_path):
    publish({"demo-1.0/a.c": b""})
    with pytest.raises(ToolchainError, match="sha256"):
        fetch.fetch(fetch.Sdist("demo", "1.0", "0" * 64))
    assert not list(tmp_path.glob("sources/*"))


def test_a_version_that_the_index_lacks_is_named(publish):
    publish({"demo-1.0/a.c": b""})
    with pytest.raises(ToolchainError, match=r"demo 2\.0.*does not list"):
        fetch.fetch(fetch.Sdist("demo", "2.0", "0" * 64))


def test_an_archive_cannot_write_outside_its_folder(publish, tmp_path):
    sdist = publish({"demo-1.0/a.c": b"", "../escaped.c": b""})
    with pytest.raises(ToolchainError):
        fetch.fetch(sdist)
    assert not list(tmp_path.glob("sources/*"))


def test_each_project_is_in_one_split_and_each_split_has_c_and_cxx():
    assert len(BY_NAME) == len(PROJECTS)
    assert {(project.split, project.language) for project in PROJECTS} == {
        (split, language) for split in SPLITS for language in ("c", "c++")
    }


def test_a_missing_debian_package_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "_NEWLIB", tmp_path / "absent")
    with pytest.raises(ToolchainError, match="apt install libnewlib-dev"):
        targets.target_flags("thumb2", cxx=False)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(InputError, match="thumb2"):
        source_files(BY_NAME["musl"], "vax")


def test_musl_compiles_with_the_wheel_alone(tmp_path):
    files = {file.name: file for file in source_files(BY_NAME["musl"], "x86-64")}
    file = files["src/stdio/vfprintf.c"]
    command = [sys.executable, "-m", "ziglang", "clang", *file.flags, "-Oz", "-c", file.path, "-o", tmp_path / "a.o"]
    subprocess.run(command, check=True)
