import os
import subprocess
import sys

MANY_GATHERS_AT_ONCE = """
from datetime import timedelta
import torch
import torch.distributed as dist
from nemo_overlap.rehearsal import gloo

gloo.install()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group, outputs = dist.new_group([0]), [torch.zeros(4) for _ in range(64)]
for turn in range(1500):
    inputs = [torch.full((4,), float(turn))]
    for work in [group.allgather_into_tensor_coalesced([output], inputs) for output in outputs]:
        work.wait()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=7), group)  # it asks for the backend's class
print(int(sum(outputs)[0]), group._get_backend(torch.device("cpu")).options._timeout.seconds)
"""


def test_many_gathers_at_once_leave_the_heap_whole():
    """With gloo's two threads a group, this aborts in malloc, as a rehearsal's parameter gathers sometimes would."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", MANY_GATHERS_AT_ONCE], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, [str(64 * 1499), "7"]), done.stderr
