"""The docs against the code. `make golden` rewrites their generated parts."""

import os
import re

import pytest

from nemo_overlap.plan.keys import TOPICS, default_in_words, keys_of
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.recipes import RECIPES
from tests.support.commands import ROOT
from tests.support.plans import plan_of

pytestmark = pytest.mark.quick

MAIN_GPUS = ("a100", "h100", "h200", "b200", "gb200", "b300", "gb300")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def table(headers, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def recipes_page():
    def cell(name, gpu):
        plan = plan_of(name.removesuffix("_perf"), gpu)
        return f"{plan.layout} ({plan.origins['tp'][0]})"

    sizes = [(f"`{r.name}`", r.gpus, r.global_batch_size, r.seq_length) for r in RECIPES.values()]
    defaults = [(*size, *(cell(name, gpu) for gpu in MAIN_GPUS)) for name, size in zip(RECIPES, sizes, strict=True)]
    shared = ("llama31_8b_perf", "llama31_70b_perf")
    sources = list(dict.fromkeys(variant.source for recipe in RECIPES.values() for variant in recipe.variants))
    published = [
        (
            f"`{name}`",
            v.gpu,
            v.precision,
            v.gpus,
            v.global_batch_size,
            " ".join(f"{k}={x}" for k, x in v.layout.by_name.items()),
            sources.index(v.source) + 1,
        )
        for name, recipe in RECIPES.items()
        if name not in shared
        for v in recipe.variants
    ]
    return "\n\n".join(
        [
            table(("Recipe", "GPUs", "Batch", "Sequence", *MAIN_GPUS), defaults),
            "## Published variants",
            "Llama 3.1 8B and 70B share those of Llama 3.",
            table(("Recipe", "GPU", "Precision", "GPUs", "Batch", "Layout", "Source"), published),
            "\n".join(f"{number}. {source}" for number, source in enumerate(sources, 1)),
        ]
    )


def hardware_page():
    headers = ("Key", "Capability", "GiB", "BF16", "FP8", "NVLink", "Domain", "Network", "Layouts from")
    rows = [
        (
            f"`{g.key}`",
            ".".join(map(str, g.capability)),
            g.memory_gib,
            g.bf16_tflops,
            g.fp8_tflops,
            g.nvlink_gb_per_s,
            g.nvlink_domain,
            g.link_gbps,
            g.like,
        )
        for g in GPUS.values()
    ]
    return table(headers, [[cell or "-" for cell in row] for row in rows])


def keys_page():
    sections = []
    for topic, record in TOPICS.items():
        rows = [(f"`{key.name}`", key.doc, default_in_words(key)) for key in keys_of(record)]
        sections += [f"### {topic}", table(("Key", "Meaning", "Default"), rows)]
    return "\n\n".join(sections)


@pytest.mark.parametrize(
    ("page", "content"), [("recipes.md", recipes_page), ("hardware.md", hardware_page), ("commands.md", keys_page)]
)
def test_generated_parts_are_current(page, content):
    path = ROOT / "docs" / page
    current = re.sub(
        r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", lambda _: f"{content()}\n", path.read_text(), flags=re.DOTALL
    )
    if os.environ.get("REWRITE_GOLDEN"):
        path.write_text(current)
    assert path.read_text() == current


def test_every_finding_code_has_a_line_and_every_line_a_code():
    source = "".join(
        path.read_text() for folder in ("nemo_overlap", "plugins", "recipes") for path in (ROOT / folder).rglob("*.py")
    )
    calls = r"(?:error|warning|note|report|fall_back|[oO]bstacle|_fault|refuse|warning\))\(\s*"
    raised = set(re.findall(calls + r'"([a-z0-9-]+)",', source))
    documented = set(
        re.findall(r"`(.*?)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/findings.md").read_text())))
    )
    assert len(raised) > 100
    assert raised - documented == set()
    assert {code for code in documented if code not in source} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
