"""The report, as a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import passopt
from cli.drills.samples import MATRIX_PRODUCT
from passopt.driver import report
from passopt.driver.result import FileResult, FunctionResult, ProjectResult

MARKUP = '<img src=x onerror="document.title=1"><h2>é &amp; {{7*7}}'
SOURCE = f"namespace net {{ {MATRIX_PRODUCT} }}"
# The report may run no script, so a page around it, as narrow as a phone, reads it.
READER = """<iframe src="report.html" width="390"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, text = node => node.innerText.trim();
  const rows = id => [...page.querySelectorAll(`#${id} tbody tr`)].map(row => [...row.cells].map(text));
  const found = {
    headings: [...page.querySelectorAll("h1, h2")].map(text),
    totals: [...page.querySelectorAll("#totals dd")].map(text),
    ...Object.fromEntries(["files", "functions", "frames", "fallbacks"].map(id => [id, rows(id)])),
    loading: page.querySelectorAll("[src], script, link, a:not([href^='#'])").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  };
  page.querySelector("summary").click();
  found.opened = text(page.querySelector("details code"));
  document.querySelector("pre").textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "net.cpp"
    path.write_text(SOURCE)
    real = passopt.optimise_file(path, options=passopt.Options(effort="fast", jobs=1))
    function = FunctionResult(MARKUP, 1500, 300, "gvn<no-pre>,sink", "gvn, sink", baseline_frame=8, frame=24)
    odd = replace(real, baseline_bytes=1500, bytes=300, functions=(function,))
    kept = replace(real, bytes=real.baseline_bytes, functions=(), fallback="no candidate was smaller")
    files = [FileResult(name, "a.o", result) for name, result in (("kept.c", kept), ("net.cpp", real), (MARKUP, odd))]
    return ProjectResult((*files, FileResult("bad.c", error=MARKUP)), 1.0)


@pytest.fixture(scope="module")
def page(project, tmp_path_factory):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    folder = tmp_path_factory.mktemp("report")
    (folder / "report.html").write_bytes(report.render_report(MARKUP, project))
    (folder / "reader.html").write_text(READER)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [browser, *flags.split(), f"--user-data-dir={folder / 'profile'}", (folder / "reader.html").as_uri()]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom)[1]))


def test_totals_and_files_are_shown_by_bytes_saved(page, project):
    assert page["totals"][2:] == [f"{project.baseline_bytes:,}", f"{project.bytes:,}", "2 of 4"]
    assert [row[0] for row in page["files"]] == [MARKUP, "net.cpp", "kept.c"]
    assert page["files"][0][1:5] == ["1,500", "300", "1,200", "80.0%"]


def test_names_are_demangled_and_stay_text(page):
    assert page["headings"] == [MARKUP, "Files", "Functions", "Stack frames", "Fallbacks"]
    assert page["functions"][0][0] == f"{MARKUP}\n{MARKUP}"
    assert "net::product(int*, int const*, int const*, int)\nnet.cpp" in [row[0] for row in page["functions"]]


def test_a_row_opens_to_its_exact_pipeline(page):
    assert (page["functions"][0][-1], page["opened"]) == ("gvn, sink", "gvn<no-pre>,sink")


def test_changed_frames_and_fallbacks_are_listed(page):
    assert page["frames"][0][1:] == ["8", "24", "+16"]
    assert page["fallbacks"] == [
        ["bad.c", "left out", MARKUP],
        ["kept.c", "kept the baseline", "no candidate was smaller"],
    ]


def test_the_page_loads_nothing_and_fits_a_phone(page):
    assert (page["loading"], page["overflow"]) == (0, 0)


def test_a_long_table_is_cut_and_says_so(project, monkeypatch):
    monkeypatch.setattr(report, "MAX_ROWS", 1)
    assert b"2 more rows are left out" in report.render_report("long", project)
