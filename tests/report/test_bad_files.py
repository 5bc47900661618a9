import gzip
import json

import pytest

from nemo_overlap.cli.main import main

pytestmark = pytest.mark.quick


@pytest.fixture
def good(traces):
    return traces.write("good.json", traces.half_hidden())


@pytest.mark.parametrize(
    ("spoil", "code", "cause"),
    [
        (lambda content: content[:-20], "trace-truncated", "JSON stops"),
        (lambda content: gzip.compress(content)[:-20], "trace-truncated", "gzip stream"),
        (lambda content: b"", "trace-truncated", "empty"),
        (lambda content: gzip.compress(content)[:-8] + bytes(8), "trace-damaged", "CRC"),
        (lambda content: content.replace(b", ", b"; "), "trace-damaged", "byte"),
        (lambda content: b"step,loss\n1,2.5\n", "not-a-trace", "not JSON"),
        (lambda content: b'{"lr": 0.1}', "not-a-trace", "traceEvents"),
        (lambda content: b"[1, 2, 3]", "not-a-trace", "no kernel"),
        (lambda content: b"[" * 100_000, "trace-damaged", "cannot be parsed"),
        (lambda content: gzip.compress(b" " * 1_100_000 + content), "trace-too-large", "limit of 1 MB"),
    ],
)
def test_a_bad_file_is_named_and_the_good_one_is_still_reported(good, report, spoil, code, cause):
    good.with_name("bad.json").write_bytes(spoil(good.read_bytes()))
    found = report(good.parent, "--max-mb", 1)
    assert (found["status"], [each["hidden_percent"] for each in found["ranks"]]) == (1, [50])
    assert "bad.json" in found["said"][code]
    assert cause in found["said"][code]


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda content: content.decode().encode("utf-8-sig"),
        lambda content: content.decode().encode("utf-16"),
        lambda content: content.replace(b"gemm", b"gem\xff"),
        lambda content: content.replace(b'"kernel"', b'"Kernel"').replace(b'"ts": 5000.0', b'"ts": "5000"'),
        lambda content: json.dumps(json.loads(content)["traceEvents"]).encode(),
    ],
)
def test_other_forms_of_a_trace_read_the_same(good, report, save):
    good.write_bytes(save(good.read_bytes()))
    assert report(good)["ranks"][0]["hidden_percent"] == 50


def test_no_communication_is_not_zero_percent(traces, good, report):
    found = report(good, traces.write("alone.json", [traces.event("gemm", 0, 10)], rank=1))
    assert (found["status"], [each["hidden_percent"] for each in found["ranks"]]) == (0, [50, None])
    assert "alone.json" in found["said"]["no-communication"]


def test_malformed_events_are_counted_and_left_out(traces, report):
    odd = ["text", traces.event("gemm", 15, 10), traces.event("gemm", 10, 15) | {"dur": "nan"}]
    found = report(traces.write("a.json", [*traces.half_hidden(), *odd]))
    assert found["ranks"][0]["hidden_percent"] == 50
    assert "3 malformed" in found["said"]["events-skipped"]


@pytest.mark.parametrize(("content", "cause"), [('{"format": 3}', "Upgrade"), ('{"format": 1, "pl', "truncated")])
def test_a_bad_run_record_does_not_hide_the_traces(good, report, content, cause):
    good.with_name("overlap_run.json").write_text(content)
    found = report(good.parent)
    assert len(found["ranks"]) == 1
    assert cause in found["said"]["bad-run-record"]


def test_with_nothing_to_report_every_cause_is_given(tmp_path, capsys):
    assert main(["report", str(tmp_path), str(tmp_path / "gone.json")]) == 2
    printed = capsys.readouterr()
    assert "[nothing-to-report]" in printed.err
    assert "gone.json' cannot be read: No such file" in printed.err


def test_the_page_never_overwrites_a_trace(good, report):
    before = good.read_bytes()
    assert main(["report", "--html", str(good), str(good)]) == 2
    assert good.read_bytes() == before
    assert "Check --html" in report(good, "--html", good.parent / "no/page.html")["said"]["bad-file"]


def test_a_name_cannot_steer_the_terminal(traces, capsys):
    paths = [traces.write(name, traces.half_hidden()) for name in ("\x1b[2J[bold].json", "b.json")]
    assert main(["report", *map(str, paths)]) == 0
    assert r"\x1b[2J[bold].json" in capsys.readouterr().out
