"""The report as one HTML file, which loads nothing from elsewhere."""

import base64
import hashlib
from importlib.resources import files

import jinja2

from nemo_overlap.plan.findings import printable
from nemo_overlap.report import curves, tunings
from nemo_overlap.report.collect import Report
from nemo_overlap.report.tables import Tables, headline


def render(report: Report) -> str:
    script, style, template = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("js", "css", "html")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shown = list(report.timelines)
    tables = Tables(report, shown)
    return environment.from_string(template).render(
        headline=headline(report),
        findings=report.findings,
        ranks=report.ranks,
        shown=shown,
        names=tables.names,
        longest_s=max((each.a_step(each.span_s) for each in report.ranks), default=0) or 1,
        tables=[table for table in (*tables.main(), tables.most_exposed()) if table.rows],
        every_rank=tables.every_rank() if len(shown) < len(report.ranks) else None,
        timelines=[timeline._asdict() for timeline in report.timelines.values()],
        runs=list(filter(None, map(curves.curves_of, report.runs))),
        chart_size=(curves.WIDTH, curves.HEIGHT),
        charts=list(map(tunings.chart_of, report.tunings)),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
