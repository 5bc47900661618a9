"""The time that `nemo-overlap status` takes to find a hang's cause in the dumps of a large job.

python -m benchmarks.flight_recorder [--ranks 4096]

The dumps are made up: TP 8 x PP 8, with 2,000 entries a rank and 45 stack frames an entry, in torch's encoding. One
rank has stopped, and the hang has spread to all others. They take 2 GB in the temporary folder, and are read warm.
"""

import argparse
import functools
import os
import pickle
import pickletools
import resource
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from nemo_overlap.status.flight_recorder import find_hang

ENTRIES, OPEN, TP, PP = 2000, 20, 8, 8
TARGET_S = 30
FRAMES = [dict(name=f"forward_{n}", filename=f"/opt/megatron/core/module_{n}.py", line=100 + n) for n in range(200)]
LABELS = dict(WORLD="default_pg", DP="DATA_PARALLEL_GROUP", TP="TENSOR_MODEL_PARALLEL_GROUP")
LABELS |= dict(PP="PIPELINE_MODEL_PARALLEL_GROUP")
NAMES = {kind: f"<{kind}>" for kind in LABELS}
LAYER = [("TP", "nccl:_all_gather_base"), ("TP", "nccl:_reduce_scatter_base")] * 4 + [("DP", "nccl:_all_gather_base")]


@functools.cache
def template(stage, culprit_stage, stopped):
    """A dump with placeholders for its groups. Every stage but the culprit's waits for the next one towards it."""
    calls = (LAYER * ENTRIES)[: ENTRIES + OPEN]
    if stage != culprit_stage:
        calls.insert(ENTRIES, ("PP", f"nccl:recv {stage}<-{stage + (1 if stage < culprit_stage else -1)}"))
    counts, entries = Counter(), []
    for index, (kind, op) in enumerate(calls[: ENTRIES if stopped else None]):
        counts[kind] += kind != "PP"
        ended, created_ns = index < ENTRIES, 1758610505947721376 + index * 10**6
        entries.append(
            dict(
                frames=FRAMES[index % 150 :][:45],
                record_id=80000 + index,
                pg_id=list(LABELS).index(kind),
                process_group=(NAMES[kind], LABELS[kind]),
                thread_name="python3",
                thread_id="23456244340032",
                collective_seq_id=30000 + counts[kind],
                p2p_seq_id=0,
                op_id=30000 + counts[kind],
                profiling_name=op,
                time_created_ns=created_ns,
                input_sizes=[[1024, 1, 8192]],
                input_dtypes=["BFloat16"],
                output_sizes=[[8192, 1, 8192]],
                output_dtypes=["BFloat16"],
                state="completed" if ended else "scheduled",
                time_discovered_started_ns=None,
                time_discovered_completed_ns=created_ns + 10**5 if ended else None,
                retired=ended,
                timeout_ms=600000,
                is_p2p=kind == "PP",
            )
        )
    config = {name: dict(name=name, desc=LABELS[kind], ranks=f"<{kind} ranks>") for kind, name in NAMES.items()}
    dump = dict(version="2.10", pg_config=config, pg_status={}, entries=entries[-ENTRIES:])
    return pickletools.optimize(pickle.dumps(dump, 2))  # like torch, it then remembers only what it refers to again


def as_opcode(text):
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def write_dumps(folder, world, culprit):
    a_stage = world // PP
    for rank in range(world):
        stage, place = divmod(rank, a_stage)
        groups = dict(
            WORLD=(0, range(world)),
            DP=(1 + stage * TP + rank % TP, range(stage * a_stage + rank % TP, (stage + 1) * a_stage, TP)),
            TP=(world + rank // TP, range(rank - rank % TP, rank - rank % TP + TP)),
            PP=(2 * world + place, range(place, world, a_stage)),
        )
        dump = template(stage, culprit // a_stage, rank == culprit)
        for kind, (name, ranks) in groups.items():
            dump = dump.replace(as_opcode(NAMES[kind]), as_opcode(str(name)), 1)
            dump = dump.replace(as_opcode(f"<{kind} ranks>"), as_opcode(str(list(ranks))), 1)
        (folder / f"rank_{rank}").write_bytes(dump)


def cpu_s():
    return sum(os.times()[:4])  # with that of the processes which have ended


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4096)
    world = parser.parse_args().ranks
    if world <= 0 or world % (TP * PP):
        parser.error(f"--ranks must be a multiple of {TP * PP}.")
    culprit = world * 2 // 3
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_dumps(folder, world, culprit)
        size = sum(path.stat().st_size for path in folder.iterdir())
        began, began_cpu = time.perf_counter(), cpu_s()
        hang = find_hang(folder)
        wall_s, spent_s = time.perf_counter() - began, cpu_s() - began_cpu
    if hang is None or hang.ranks != (culprit,) or hang.skipped:
        sys.exit(f"Rank {culprit} had stopped, but the answer is {hang}")
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(hang.summary)
    print(f"{world:,} dumps, {size / 1e9:.1f} GB: {wall_s:.1f} s (target {TARGET_S} s), {spent_s:.1f} s of CPU time")
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}, {peak_mib:.0f} MiB in this process")


if __name__ == "__main__":
    main()
