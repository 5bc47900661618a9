import gzip
import json

import pytest

from nemo_overlap.cli.main import main


class Traces:
    """Writes small traces whose figures can be worked out by hand. Times are in milliseconds."""

    def __init__(self, folder):
        self.folder = folder

    @staticmethod
    def event(name, start, end, cat="kernel", pid=0, tid=7, **args):
        return dict(ph="X", cat=cat, name=name, pid=pid, tid=tid, ts=start * 1e3, dur=(end - start) * 1e3, args=args)

    def nccl(self, start, end, group="DATA_PARALLEL_GROUP_WITH_CP", name="ncclDevKernel_AllGather_RING_LL"):
        return self.event(name, start, end, **{"Process Group Description": group})

    def half_hidden(self):
        return [self.event("gemm", 0, 10), self.nccl(5, 15)]

    def write(self, name, events, rank=0, groups=(), pipeline=None, node=None):
        info = {"rank": rank, "world_size": 8, "pg_config": [{"pg_desc": group, "pg_size": 2} for group in groups]}
        if pipeline:
            info["pg_config"].append({"pg_desc": "PIPELINE_MODEL_PARALLEL_GROUP", "ranks": list(pipeline)})
        content = json.dumps({"distributedInfo": info, "host_name": node, "traceEvents": events}).encode()
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return path


@pytest.fixture
def traces(tmp_path):
    return Traces(tmp_path)


@pytest.fixture
def report(capsys):
    """`nemo-overlap report ... --json`, with its exit status under "status" and its findings by code."""

    def call(*arguments):
        status = main(["report", *map(str, arguments), "--json"])
        printed = json.loads(capsys.readouterr().out)
        return printed | {"status": status, "said": {each["code"]: each["message"] for each in printed["findings"]}}

    return call
