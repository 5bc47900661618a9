"""A rank that only meets the others: `meeting.py FOLDER TIMEOUT_S [fail-once]`. It notes each time that they met."""

import os
import sys
from pathlib import Path

from nemo_overlap.node.agreement import Vote
from nemo_overlap.node.probe import node_name
from nemo_overlap.training.ranks import agree_before_groups
from tests.support.waiting import wait_for

folder, rank = Path(sys.argv[1]), os.environ.get("RANK") or os.environ["SLURM_PROCID"]
agree_before_groups(Vote("h100", "plan", node_name()), int(sys.argv[2]))
attempt = len(list(folder.glob(f"met-{rank}-*")))
(folder / f"met-{rank}-{attempt}").write_text(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))
if "fail-once" in sys.argv and attempt == 0:
    wait_for(lambda: len(list(folder.glob("met-*"))) == 2, "the other rank")
    if rank == "0":
        sys.exit(1)
    wait_for(lambda: False, "torchrun to end this rank, as it would one that hangs in a collective")
