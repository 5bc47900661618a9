"""Tuned files, from the tuner's own conductor. Its trials are played by a launcher that only writes their steps."""

import json
from dataclasses import replace
from unittest import mock

from nemo_overlap.node.handoff import Node, Submission
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.records.tuned_file import TunedFile
from nemo_overlap.run_files import TRIAL_STEPS_FILE
from nemo_overlap.tuning import conductor, watch
from nemo_overlap.tuning.launchers import LOG_FILE
from nemo_overlap.tuning.order import Order
from nemo_overlap.tuning.out_file import OutFile
from tests.support.driver import ANSWERS
from tests.support.plans import job_and_request


def probed(gpu):
    major, minor, memory, name = ANSWERS[gpu]
    return Probe.from_dict(dict(format=1, name=name, capability=[major, minor], memory_mib=memory, count=8))


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 20 * seconds


class Played:
    """`script(plan, number)` returns a dict: `step_s`, and perhaps `loss`, `norm`, `steps`, `status` and `log`."""

    def __init__(self, script, gpu, clock):
        self.script, self.gpu, self.clock, self.plans, self.is_running = script, gpu, clock, [], False

    def start(self, folder, job):
        assert not self.is_running
        [task] = Submission.decode(job).tasks
        self.plans.append(Node(task, probed(self.gpu), {}).booted_plan())
        usual = dict(loss=11.0, norm=2.0, steps=watch.STEPS, status=0, log="")
        self.play = usual | self.script(self.plans[-1], int(folder.name.removeprefix("trial-")))
        self.folder, self.started, self.is_running = folder, self.clock.now, True
        (folder / LOG_FILE).write_text(self.play["log"])

    def exit_status(self):
        play = self.play
        done = int(min(play["steps"], max(0, self.clock.now - self.started - 100) // play["step_s"]))
        line = json.dumps([play["step_s"], play["loss"], play["norm"]])
        (self.folder / TRIAL_STEPS_FILE).write_text(f"{line}\n" * done)
        return play["status"] if done == play["steps"] else None

    def stop(self):
        self.is_running = False


def conducted(out, script, gpu="h100", minutes=600, earlier=None, name="llama3_70b", **keys):
    """Tunes into the file `out`. Returns the result, the launcher and the lines of progress."""
    job, request = job_and_request(name, **keys)
    order = Order.decode(Order(Task(job, request), "asked", 60 * minutes, earlier or TunedFile()).encode())
    clock, lines, saved = Clock(), [], []
    launcher, trial = Played(script, gpu, clock), Task(replace(job, synthetic_data=True, saves=False), request)
    with (
        mock.patch("nemo_overlap.node.boot.probe", lambda: probed(gpu)),
        mock.patch.object(conductor, "time", clock),
        mock.patch.object(watch, "time", clock),
    ):
        try:
            tuning = conductor.Conductor(order, trial, launcher, out.parent, saved.append, lines.append).conduct()
        finally:
            OutFile(out).add(saved[-1])  # once, which is quicker
    return tuning, launcher, lines


def with_a_better_way(plan, _):
    """A cluster that is a fifth slower than estimated, where TP 8, a larger bucket and 8 connections each gain."""
    step_s = 1.2 * plan.predicted.step.step_s
    step_s *= 0.9 if plan.layout.tp == 8 else 1
    step_s *= 0.95 if plan.overlap.bucket_size == 2**27 else 1
    return dict(step_s=step_s * (0.95 if plan.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "8" else 1))
