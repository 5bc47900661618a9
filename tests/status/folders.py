"""Runs' folders as a job on other machines leaves them, and what launchers print."""

import time
from dataclasses import replace

from nemo_overlap.node.attempts import Failure, Places, begin_attempt

NODES = ["n1"] * 4 + ["n2"] * 4


def attempt_in(folder, notes=(), log=None, silent_s=0, tasks=True, nodes=NODES, saves=True, version="", **values):
    """`notes` are (rank, kind) in the order of time."""
    attempt, progress = begin_attempt(folder, time.time() - silent_s - 1000, saves, version)
    path = attempt.folder.with_suffix(".log")
    path.write_text(log or "")
    moment = time.time() - silent_s
    usual = dict(process_space="elsewhere", logs=[str(path)], updated=moment, last_step_at=moment, step=100)
    attempt.write(replace(progress, **usual | values))
    ranks = range(len(nodes))
    attempt.write(Places(nodes, [rank // 4 for rank in ranks], [rank % 4 for rank in ranks], [], [], tasks))
    for rank, kind in notes:
        attempt.note_failure(rank, kind, Failure(f"RuntimeError: of rank {rank}", 100))
    return attempt


def all_but(*ranks, kind):
    return [(rank, kind) for rank in range(len(NODES)) if rank not in ranks]


def slurm_ends(why=""):
    return f"slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05{why} ***\n"
