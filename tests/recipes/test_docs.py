"""The docs against the code. `make golden` rewrites their generated parts."""

import os
import re

import pytest

from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.recipes import RECIPES
from tests.recipes import reference_page
from tests.recipes.reference_page import table
from tests.support.commands import ROOT, command
from tests.support.plans import plan_of

pytestmark = pytest.mark.quick

MAIN_GPUS = ("a100", "h100", "h200", "b200", "gb200", "b300", "gb300")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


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


def readmes_example():
    words = ["explain", "llama3_70b_perf", "--gpu", "h100"]
    submit = "nemo llm pretrain --factory llama3_70b_perf -y run.executor=cluster"
    return f"```console\n$ {submit}\n$ nemo-overlap {' '.join(words)}\n{command('nemo-overlap', *words).stdout}```"


GENERATED = {
    "explain": ("README.md", readmes_example),
    "recipes": ("docs/recipes.md", recipes_page),
    "hardware": ("docs/hardware.md", hardware_page),
    "commands": ("docs/reference.md", reference_page.commands),
    "keys": ("docs/reference.md", reference_page.keys),
    "python": ("docs/reference.md", reference_page.python),
}


@pytest.mark.parametrize("part", GENERATED)
def test_generated_parts_are_current(part):
    page, content = GENERATED[part]
    path, between_marks = ROOT / page, rf"(?s)(?<=<!-- generated: {part} -->\n).*?(?=<!-- end -->)"
    current, count = re.subn(between_marks, lambda _: f"{content()}\n", path.read_text(), count=1)
    assert count == 1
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
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def leads_somewhere(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
