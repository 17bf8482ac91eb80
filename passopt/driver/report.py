"""The HTML report: one page with no script, that needs no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from passopt import __version__
from passopt.driver.result import ProjectResult
from passopt.objects.demangle import demangle

MAX_ROWS = 2000  # in each table, so that the page of a large project still opens


def render_report(title: str, project: ProjectResult) -> bytes:
    environment = Environment(
        loader=PackageLoader("passopt.driver", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        demangle=demangle,
        number="{:,}".format,
        signed=lambda number: f"{number:+,}".replace("-", "\N{MINUS SIGN}") if number else "0",
        percent="{:.1%}".format,
    )
    functions = [(name, function) for name, result in project.done for function in result.functions]
    changed = [(name, each) for name, each in functions if each.saved or each.put_back]
    frames = [(name, each) for name, each in functions if each.bytes and each.frame != each.baseline_frame]
    page = environment.get_template("report.html").render(
        title=title,
        version=__version__,
        project=project,
        engines=sorted({result.engine for _, result in project.done if result.engine}),
        functions=sorted(changed, key=lambda row: -row[1].saved),
        unchanged=len(functions) - len(changed),
        frames=sorted(frames, key=lambda row: row[1].baseline_frame - row[1].frame),
        fallbacks=[(name, result.fallback) for name, result in project.done if result.fallback],
        most=MAX_ROWS,
    )
    return page.encode(errors="replace")  # a path need not be valid UTF-8
