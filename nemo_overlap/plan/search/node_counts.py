"""The smaller node counts on which a job has a layout with even stages, at its own global batch."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_overlap.plan.estimate.margin import with_asked_margin_only
from nemo_overlap.plan.parsing.pipeline_split import EVEN
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import layout_pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.search.ranking import has_layout


def smaller_node_counts(job: Job, hardware: Hardware, request: Request) -> Iterator[int]:
    """Yields them from the largest. Uneven stages would allow too many to search."""
    job, request = with_asked_margin_only(job), request.with_fallbacks(layout_pins(pipeline_split=EVEN))
    for nodes in range(job.num_nodes - 1, 0, -1):
        if _may_divide(job, nodes * job.gpus_per_node) and has_layout(replace(job, num_nodes=nodes), hardware, request):
            yield nodes


def _may_divide(job: Job, gpus: int) -> bool:
    """Tells whether DP could divide the batch, TP the KV heads, CP the sequence and PP the layers."""
    model = job.model
    slots = range(model.layers, model.layers + (3 if model.ends_count_as_layers else 1))
    return any(job.global_batch_size * model.kv_heads * job.seq_length * count % gpus == 0 for count in slots)
