"""The page, in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from nemo_overlap.node.attempts import Cause
from nemo_overlap.node.history import Entry, append
from tests.status.folders import attempt_in
from tests.support.commands import ROOT
from tests.support.plans import plan_of
from tests.support.records import write_plan

MARKUP = "</script><img src=x onerror=document.title='ran'><!--"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LABEL_WIDTH, LANE_HEIGHT = 100, 17
BLUE, PURPLE, VERMILION = [0, 114, 178], [142, 107, 191], [213, 94, 0]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def visit(browser, report, tmp_path):
    """Opens the page of some traces. It may raise no error, and load nothing but itself."""
    page, path, complaints, loaded = browser.new_page(), tmp_path / "page.html", [], []
    page.on("pageerror", lambda problem: complaints.append(str(problem)))
    page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: loaded.append(request.url))

    def open_page(*paths):
        report(*paths, "--html", path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert (complaints, loaded) == ([], [path.as_uri()])


def place(page, lane, share):
    width = page.locator("canvas").first.bounding_box()["width"]
    return {"x": LABEL_WIDTH + share * (width - LABEL_WIDTH), "y": (lane + 0.5) * LANE_HEIGHT}


def colour(page, lane, share):
    read = "(canvas, {x, y}) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"
    return page.locator("canvas").first.evaluate(read, place(page, lane, share))


def test_the_breakdown_and_the_timeline_show_the_trace(traces, visit):
    page = visit(traces.write("a.json", traces.half_hidden()))
    assert "50% of the communication was hidden" in page.inner_text("#headline")
    widths = [part.bounding_box()["width"] for part in page.locator(".stack i").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.01)
    assert [colour(page, 0, 0.1), colour(page, 1, 0.5), colour(page, 2, 0.9)] == [BLUE, PURPLE, VERMILION]
    assert colour(page, 0, 0.9) != BLUE
    assert colour(page, 2, 0.5) != VERMILION


def test_dragging_zooms_and_the_buttons_move(traces, visit):
    page = visit(traces.write("a.json", traces.half_hidden()))
    canvas = page.locator("canvas")
    canvas.drag_to(canvas, source_position=place(page, 0, 0.7), target_position=place(page, 0, 0.95))
    assert colour(page, 2, 0.1) == VERMILION
    page.click("#whole")
    page.click("#closer")
    page.click("#earlier")
    assert page.inner_text("#range") == "0 ms to 7.5 ms"


def test_names_stay_text(traces, visit):
    events = [traces.event("gemm", 0, 10), traces.nccl(5, 15, name=f"ncclKernel{MARKUP}")]
    traces.write('"><img src=x>.json', events, rank=None)
    (traces.folder / "<img src=y>.json").write_text("no trace")
    page = visit(traces.folder)
    page.locator("canvas").hover(position=place(page, 1, 0.5))
    assert MARKUP in page.inner_text("#tip")
    assert MARKUP in page.locator("table").last.inner_text()
    assert '"><img src=x>.json' in page.inner_text("#breakdown")
    assert "<img src=y>.json" in page.inner_text("#findings")
    assert (page.locator("img").count(), page.title()) == (0, "Overlap report")


def test_a_long_trace_is_thinned_and_keeps_its_time(traces, visit):
    kernels = [traces.event("gemm", start, start + 0.5) for start in range(100_000)]
    page = visit(traces.write("a.json", [*kernels, traces.nccl(0, 10)]))
    bars = page.evaluate("JSON.parse(document.getElementById('timelines').textContent)[0].lanes[0][1]")
    assert len(bars) <= 30_000
    assert sum(bar[2] for bar in bars) == 100_000 * 500


def test_a_tuning_is_drawn_with_its_gains_spreads_and_estimates(visit, report, tmp_path):
    stored = (ROOT / "tests/stored/tuned_format_1/tuned.json").read_text()
    (path := tmp_path / "tuned.json").write_text(stored.replace("TP8 DP8 MBS1", MARKUP))
    on_h100, on_b200 = report(path)["tunings"]
    best, default = on_h100["candidates"][0], next(each for each in on_h100["candidates"] if each["name"] == "default")
    assert best["is_chosen"] and best["gain"] == pytest.approx(default["step_s"] / best["step_s"] - 1)
    assert on_b200["candidates"][-1]["remark"].startswith("hung in trial 4. It had not warmed up")

    page = visit(path)
    first = page.locator(".tuning").first
    assert first.locator(".row").count() == 2 * len(on_h100["candidates"])
    assert first.locator(".name").first.inner_text().startswith(MARKUP)
    assert first.locator(".dot.hidden").bounding_box()["x"] > first.locator(".zero").first.bounding_box()["x"] + 100
    assert first.locator(".figure").last.inner_text() == "1.20 times"
    assert "hung in trial 4" in page.locator(".trouble").last.inner_text()


def test_a_runs_curves_have_its_saves_its_restart_and_its_spike(tmp_path, visit):
    def trained(first, last):
        return [Entry(n, loss=9 if n == 777 else 2, step_s=14, gpu_gib=50, host_gib=9) for n in range(first, last + 1)]

    write_plan(tmp_path / "run", plan_of())
    failed = attempt_in(tmp_path / "run")
    failed.write(Cause("kill", f"Rank 5 was killed. {MARKUP}", ""))
    append(failed.history, [*trained(1, 5000), Entry(5000, saved=True), *trained(5001, 6000)])
    with failed.history.open("a") as file:
        file.write('{"step": 6001, "lo')
    append(attempt_in(tmp_path / "run").history, [*trained(5001, 10_000), Entry(10_000, saved=True)])

    page = visit(tmp_path / "run")
    titles = [title.split()[0] for title in page.locator("figcaption").all_inner_texts()]
    assert titles == ["Loss", "Seconds", "Rank", "Rank"]
    loss = page.locator("figure").first
    before, after = (line.get_attribute("points").split() for line in loss.locator("polyline").all())
    assert ("77.7,0.0" in before, len(before) < 700, after[0]) == (True, True, "500.1,100.0")
    assert [mark.get_attribute("x1") for mark in loss.locator(".save").all()] == ["500.0", "1000.0"]
    assert loss.locator(".restart").text_content() == f"A restart from step 5,000. Rank 5 was killed. {MARKUP}"
    assert (page.locator("line.estimate").count(), page.locator("img").count()) == (2, 0)


def test_the_page_of_640_ranks_is_small_and_leads_to_the_slow_one(traces, visit, tmp_path):
    for rank in range(640):
        busy = 0.9 if rank == 333 else 0.5
        events = [traces.event("gemm", start, start + busy) for start in range(40)]
        traces.write(f"ranks/{rank}.json", [*events, traces.nccl(0, 40)], rank, pipeline=range(rank % 80, 640, 80))
    page = visit(tmp_path / "ranks")
    assert (tmp_path / "page.html").stat().st_size < 1e6  # and the timelines have a budget of their own
    assert (page.locator("#all-ranks > div").count(), page.locator("canvas").count()) == (640, 16)
    assert "rank 333 stage 4" in page.inner_text("#timeline")
    page.click("#every-rank summary")
    assert page.locator("#every-rank tr").count() == 641
