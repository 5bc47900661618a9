"""The report as one HTML file, which loads nothing from elsewhere."""

import base64
import hashlib
from importlib.resources import files

import jinja2

from nemo_overlap.plan.findings import printable
from nemo_overlap.report import tables, tunings
from nemo_overlap.report.collect import Report


def render(report: Report) -> str:
    script, style, template = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("js", "css", "html")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(template).render(
        headline=tables.headline(report),
        findings=report.findings,
        ranks=[(tables.trace_name(report, each), each) for each in report.ranks],
        longest_s=max((each.a_step(each.span_s) for each in report.ranks), default=0) or 1,
        tables=[table for table in (*tables.tables(report), tables.most_exposed(report)) if table.rows],
        timelines=[report.timelines[each.file]._asdict() for each in report.ranks],
        charts=list(map(tunings.chart_of, report.tunings)),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
