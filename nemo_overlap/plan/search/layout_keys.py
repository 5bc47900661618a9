"""The keys that ask for a layout."""

from collections.abc import Iterable
from typing import Any

from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.search.layout_choice import choose_layout


def layout_keys(layout: Layout) -> Pins:
    """Returns every key of the layout."""
    return Pins.from_record(layout, SET_BY_USER).only(setting for setting in settings_of(Layout) if setting.parse)


def launch_keys(layout: Layout) -> Pins:
    """Returns the layout's sizes, and whatever else is not as usual."""
    keys = layout_keys(layout)
    usual = Layout(layout.gpus, etp=layout.tp, sequence_parallel=layout.tp > 1)
    needed = keys.only([Layout.tp, Layout.pp, Layout.vp, Layout.cp, Layout.micro_batch_size, Layout.fsdp])
    if (layout.ep, layout.etp) != (usual.ep, usual.etp):
        needed |= keys.only([Layout.ep, Layout.etp])
    return needed | keys.only(setting for setting in settings_of(Layout) if setting.of(layout) != setting.of(usual))


def keys_to_get(
    layout: Layout, job: Job, hardware: Hardware, request: Request, starting_from: Iterable[Setting[Any]] = ()
) -> Pins:
    """Returns few keys that give this layout when they are laid over the request: its sizes, or `starting_from`.

    What the sizes leave open could come from the request, a published variant or a search, so the choice is tried.
    """
    every, keys = layout_keys(layout), launch_keys(layout)
    keys = keys.only(starting_from) or keys
    while True:
        chosen = choose_layout(job, hardware, Decisions(request.with_pins(keys))).layout
        differing = every.only(each for each in settings_of(Layout) if each.of(chosen) != each.of(layout))
        if differing.by_name.keys() <= keys.by_name.keys():
            return keys
        keys |= differing
