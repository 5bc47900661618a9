"""The cost of `nemo-overlap report`, beside HolisticTraceAnalysis (HTA), and the cost of the Throughput callback.

python -m benchmarks.report traces FOLDER [--hta-python PYTHON]
python -m benchmarks.report ranks
python -m benchmarks.report callback
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

ROUNDS = 5
HUGE_BYTES = 500e6
OURS = [str(Path(sys.executable).with_name("nemo-overlap")), "report", "--json"]
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis

analysis = TraceAnalysis(trace_files={int(sys.argv[2]): sys.argv[1]}, trace_dir="/", include_last_profiler_step=True)
print(analysis.get_comm_comp_overlap(visualize=False)["comp_comm_overlap_pctg"][0])
"""


def whole_process(*command):
    """Seconds, peak bytes and standard output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-3000:]}")
        return seconds, usage.ru_maxrss * 1024, output.read()


def against_hta(paths, python):
    for path in paths:
        ours, theirs = [], []
        for _ in range(ROUNDS if path == paths[-1] else 1):
            ours.append(whole_process(*OURS, path))
            [rank] = json.loads(ours[-1][2])["ranks"]
            theirs.append(whole_process(python, "-c", HTA, path.absolute(), rank["rank"]))
        print(f"{path.name}: {rank['hidden_percent']}% hidden; HTA says {theirs[-1][2].split()[-1]}%")
    ours_s, theirs_s = (statistics.median(run[0] for run in runs) for runs in (ours, theirs))
    print(
        f"{path.name}: {ours_s:.2f} s, HTA {theirs_s:.2f} s: {theirs_s / ours_s:.1f} times as fast (median of {ROUNDS})"
    )


def write_huge(source, target):
    """The source's events again and again, each time later than the last."""
    trace = msgspec.json.decode(gzip.decompress(source.read_bytes()))
    events = trace.pop("traceEvents")
    spans = [event for event in events if event["ph"] == "X"]
    period = max(event["ts"] + event["dur"] for event in spans) - min(event["ts"] for event in spans)
    with target.open("wb") as file:
        file.write(msgspec.json.encode(trace)[:-1] + b',"traceEvents":[{}')
        while file.tell() < HUGE_BYTES:
            file.write(b"," + msgspec.json.encode(events)[1:-1])
            for event in events:
                event["ts"] += period
        file.write(b"]}")


def huge(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "huge.json")
        write_huge(source, path)
        size = path.stat().st_size
        subprocess.run(["gzip", "-1", "--keep", path], check=True)
        for label, *arguments in ("plain", path), ("gzipped, with --html", f"{path}.gz", "--html", f"{path}.html"):
            seconds, peak, _ = whole_process(*OURS, *arguments)
            print(f"{size / 1e6:.0f} MB, {label}: {seconds:.1f} s, memory {peak / size:.2f} times its size")


def callback_cost():
    """Times the callback's own hooks inside a rehearsal that logs to TensorBoard."""
    import fiddle as fdl
    from nemo.collections.llm.recipes.log.default import tensorboard_logger

    from nemo_overlap.recipes import llama3_8b_perf
    from nemo_overlap.training.throughput import Throughput

    spent = []

    def timed(hook):
        def call(callback, trainer, *arguments):
            began = time.perf_counter()
            hook(callback, trainer, *arguments)
            spent.append((began, time.perf_counter() - began))
            if len(spent) == 2 * trainer.max_steps and trainer.is_global_zero:
                own, whole = sum(seconds for _, seconds in spent), began - spent[0][0]
                each = f"{own / trainer.max_steps * 1e6:.0f} us of a {whole / trainer.max_steps * 1e3:.0f} ms step"
                print(
                    f"Throughput's cost, logging every {trainer.log_every_n_steps}: {each}, {own / whole:.2%}",
                    flush=True,
                )

        return call

    Throughput.on_train_batch_start = timed(Throughput.on_train_batch_start)
    Throughput.on_train_batch_end = timed(Throughput.on_train_batch_end)
    for interval in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            recipe = llama3_8b_perf(rehearse=True, dir=folder, num_gpus_per_node=2, pp=1, max_steps=100)
            recipe.trainer.log_every_n_steps = interval
            recipe.log.tensorboard = tensorboard_logger(name="board")
            fdl.build(recipe)()


def write_ranks(folder, count):
    """Made-up traces of a job with eight stages, each with 3,000 kernels that compute and 1,500 that communicate."""
    groups = ("TENSOR_MODEL", "CONTEXT", "EXPERT_MODEL", "PIPELINE_MODEL", "DATA")
    for rank in range(count):
        events = [dict(ph="X", cat="kernel", name="gemm", ts=n * 900.7, dur=700.3 + rank % 9) for n in range(3000)]
        for n in range(1500):
            group = {"Process Group Description": f"{groups[n % 5]}_PARALLEL_GROUP"}
            events.append(dict(ph="X", cat="kernel", name="ncclDevKernel", ts=n * 1801.4, dur=880.9, args=group))
        ranks = list(range(rank % (count // 8), count, count // 8))
        info = dict(rank=rank, world_size=count, pg_config=[dict(pg_desc="PIPELINE_MODEL_PARALLEL_GROUP", ranks=ranks)])
        trace = dict(distributedInfo=info, host_name=f"n{rank // 8}", traceEvents=events)
        Path(folder, f"rank{rank}.json").write_bytes(msgspec.json.encode(trace))


def many_ranks():
    for count in (160, 320, 640):
        with tempfile.TemporaryDirectory() as folder:
            write_ranks(folder, count)
            page = Path(folder, "page.html")
            seconds = statistics.median(whole_process(*OURS[:2], folder, "--html", page)[0] for _ in range(3))
            print(f"{count} ranks with --html: {seconds:.1f} s, and a page of {page.stat().st_size / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("callback").set_defaults(run=callback_cost)
    parts.add_parser("ranks").set_defaults(run=many_ranks)
    traces = parts.add_parser("traces")
    traces.add_argument("folder", type=Path, help="of .json.gz traces; the largest is timed")
    traces.add_argument("--hta-python", metavar="PYTHON", help="an interpreter that has HolisticTraceAnalysis")
    arguments = parser.parse_args()
    if arguments.part != "traces":
        arguments.run()
        return
    if not (paths := sorted(arguments.folder.glob("*.json.gz"), key=lambda path: path.stat().st_size)):
        parser.error(f"{arguments.folder} holds no .json.gz trace.")
    if arguments.hta_python:
        against_hta(paths, arguments.hta_python)
    huge(paths[-1])


if __name__ == "__main__":
    main()
