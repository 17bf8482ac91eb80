"""Where the corpus's files come from: PyPI, the ziglang wheel, Debian and Csmith. None is kept in the repository.

A source distribution is pinned by its hash and only unpacked: none of its code runs.
"""

import base64
import hashlib
import html
import http.client
import io
import os
import re
import subprocess
import tarfile
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.cache import cache_folder
from passopt.errors import ToolchainError
from passopt.storage import write_atomically

_DEFAULT_INDEX = "https://pypi.org/simple"
_TIMEOUT_SECONDS = 120
# Small programs, without the checksum of every global that would make each `main` alike.
_CSMITH_OPTIONS = ("--max-funcs", "8", "--max-block-depth", "3", "--max-expr-complexity", "4")


@dataclass(frozen=True)
class Sdist:
    """A source distribution on PyPI, pinned by its hash."""

    package: str  # normalised, as the simple index spells it
    version: str
    sha256: str


def sources_folder() -> Path:
    return cache_folder() / "sources"


def fetch(sdist: Sdist) -> Path:
    """Return the top folder of the unpacked distribution. Only the first call uses the network."""
    folder = sources_folder() / f"{sdist.package}-{sdist.version}-{sdist.sha256[:8]}"
    if folder.is_dir():
        return folder
    try:
        archive = _download(_archive_url(sdist))
        if hashlib.sha256(archive).hexdigest() != sdist.sha256:
            raise ValueError("its sha256 is not the pinned one")
        _unpack(archive, folder)
    except (OSError, KeyError, ValueError, tarfile.TarError, http.client.HTTPException) as error:
        raise ToolchainError(f"cannot fetch the source of {sdist.package} {sdist.version}: {error}") from error
    return folder


def debian_path(path: Path, package: str) -> Path:
    if not path.exists():
        raise ToolchainError(f"{path} is missing: apt install {package}")
    return path


def debian_archive(path: Path, package: str) -> Path:
    """Return the top folder of a source archive that a Debian package installs, unpacked once."""
    archive = debian_path(path, package).read_bytes()
    folder = sources_folder() / f"{package}-{hashlib.sha256(archive).hexdigest()[:8]}"
    if not folder.is_dir():
        _unpack(archive, folder)
    return folder


def csmith_programs(count: int) -> Path:
    """Return a folder with one program for each seed from 1 to `count`."""
    folder = sources_folder() / f"csmith-{count}-{hashlib.sha256(repr(_CSMITH_OPTIONS).encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(1, count + 1):
        program = folder / f"seed{seed:03}.c"
        if not program.exists():
            write_atomically(program, run_csmith(("--seed", str(seed), *_CSMITH_OPTIONS)))
    return folder


def run_csmith(options: Sequence[str]) -> bytes:
    """Return the program that Csmith writes with these options."""
    try:
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:  # Csmith leaves a platform.info where it runs
            return subprocess.check_output(["csmith", *options], cwd=scratch, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise ToolchainError(f"csmith gave no program (apt install csmith): {error}") from error


def _index() -> str:
    return os.environ.get("PIP_INDEX_URL") or _DEFAULT_INDEX


def _archive_url(sdist: Sdist) -> str:
    page = f"{_index().rstrip('/')}/{sdist.package}/"
    listing = _download(page + "index.html" if page.startswith("file:") else page).decode()
    for link in re.findall(r"""href=["']([^"']+)""", listing):
        url = urllib.parse.urldefrag(urllib.parse.urljoin(page, html.unescape(link))).url
        if urllib.parse.urlsplit(url).path.endswith(f"-{sdist.version}.tar.gz"):
            return url
    raise ValueError("the package index does not list it")


def _origin(parts: urllib.parse.SplitResult) -> tuple[object, ...]:
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


class _Login(urllib.request.BaseHandler):
    """Sends the login that is in a URL with each request to that scheme, host and port, redirected ones too."""

    def __init__(self, *urls: urllib.parse.SplitResult) -> None:
        self._logins = {
            _origin(url): f"{url.username}:{url.password or ''}" for url in urls if url.username is not None
        }

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if login := self._logins.get(_origin(urllib.parse.urlsplit(request.full_url))):
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {encoded}")
        return request

    https_request = http_request


def _download(url: str) -> bytes:
    # Private indexes carry a login in the URL. urllib cannot use it there, and would print it in its errors.
    parts = urllib.parse.urlsplit(url)
    if parts.username is not None:
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
    opener = urllib.request.build_opener(_Login(urllib.parse.urlsplit(_index()), parts))
    with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
        return bytes(response.read())


def _unpack(archive: bytes, folder: Path) -> None:
    """Unpack beside `folder` and rename, so that a folder that exists is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial") as partial:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:  # Debian 12's Python has no extraction filters
                if not (path := Path(partial, member.name).resolve()).is_relative_to(Path(partial).resolve()):
                    raise ValueError(f"{member.name!r:.80} lies outside the archive")
                if not member.isdir() and (content := tar.extractfile(member)):  # a link becomes a copy
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch(0o777 if member.mode & 0o100 else 0o666)
                    path.write_bytes(content.read())
                    os.utime(path, (member.mtime, member.mtime))
        (top,) = Path(partial).iterdir()
        try:
            top.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process got there first
                raise
