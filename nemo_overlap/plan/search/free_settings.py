"""Which settings of somebody else's layout a search may change, and which follow from a key."""

from dataclasses import replace
from typing import Any

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import END_STAGES, MEMORY_SAVERS, Layout, states_stages
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of

Settings = list[Setting[Any]]
ENDS: Settings = [Layout.embedding_as_layer, Layout.loss_as_layer]
# Each of these needs other fields too, which a later plan could not give back to the recipe.
_NEVER_SEARCHED: Settings = [
    *(Layout.fsdp, Layout.cuda_graphs, Layout.buffer_registration, Layout.keep_fp8_transpose_cache, *END_STAGES)
]


def searchable(job: Job, layout: Pins, layers_alike: bool, also_kept: Settings) -> Settings:
    """Lists the settings that a search may change without breaking the recipe."""
    kept = [*_NEVER_SEARCHED, *also_kept]
    if states_stages(layout):
        kept += [Layout.pp, Layout.vp, Layout.pipeline_split, *ENDS]
    if not job.megatron_ddp or layout[Layout.optimizer_instances] > 1:
        kept += [Layout.optimizer_instances]
    if layout[Layout.recompute] == "selective":  # it names its modules
        kept += MEMORY_SAVERS
    if not layers_alike:  # a spec of its own may know neither chunks nor CP
        kept += [Layout.vp, Layout.cp, Layout.pipeline_split, *ENDS]
    if job.config.moe_token_dispatcher_type == "flex":
        kept += [Layout.ep, Layout.etp]
    return [setting for setting in settings_of(Layout) if setting not in kept]


def left_to_a_search(job: Job, request: Request, free: Settings, own: dict[str, Any] | None) -> tuple[Job, Request]:
    """Returns the job as it is when a search chooses the `free` settings. `own` has their first values."""
    own = own or request.layout.only(free).by_name
    model = replace(job.model, ends_count_as_layers=Layout.embedding_as_layer in free)
    config = job.config
    if Layout.recompute in free and Layout.recompute_layers in free:
        config = replace(config, recompute_method=None, recompute_num_layers=None)
    unpinned = replace(request, pins=request.pins.without(free))
    return replace(job, model=model, config=config, searches=True, own_layout=own), unpinned


def following(before: Pins, asked: Pins) -> Settings:
    """Lists the settings of the layout `before` that must be made anew when it gets the keys `asked`."""
    follow: Settings = []
    if Layout.tp in asked and asked[Layout.tp] != before[Layout.tp]:
        follow += [Layout.sequence_parallel, *([Layout.etp] if before[Layout.etp] == before[Layout.tp] else [])]
    if asked.get(Layout.pp) == 1:
        follow += [Layout.vp, Layout.pipeline_split, *ENDS, *END_STAGES]
    if states_stages(asked):
        follow += [Layout.vp, *ENDS, *END_STAGES]
    if asked.only(MEMORY_SAVERS):
        follow += MEMORY_SAVERS
    return follow
