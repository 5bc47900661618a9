"""Gives each of the two CUDA streams of Megatron's expert overlap a thread, without which a CPU overlaps nothing.

It serves a model without a pipeline. Like the rest of the CPU stand-in, it patches a rank's process for good.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from lightning.pytorch.callbacks import Callback
from megatron.core.models.common.model_chunk_schedule_plan import TransformerModelChunkSchedulePlan as Plan
from megatron.core.pipeline_parallel import utils

from nemo_overlap.rehearsal import cpu_device


class StreamsAsThreads(Callback):
    """A node of the schedule is queued on its stream's thread, and the next node of its micro-batch waits for it."""

    def on_train_start(self, *_):
        utils.set_streams()
        streams = utils.get_comp_stream(), utils.get_comm_stream()
        threads = {stream: ThreadPoolExecutor(1, initializer=cpu_device.enter_thread) for stream in streams}
        queued = []

        def on_its_stream(direction):
            def queue(node, inputs=()):
                if node.name == "loss_func":  # the schedule reads its result at once
                    return direction(node, inputs)
                queued.append(threads[node.stream].submit(lambda: direction(node, _result(inputs))))
                return queued[-1]

            return queue

        def when_all_have_run(function):
            def wait(*args, **kwargs):
                while queued:
                    queued.pop().result()
                return function(*args, **kwargs)

            return wait

        run, nodes = Plan.run, utils.ScheduleNode
        nodes.forward, nodes.backward = on_its_stream(nodes.forward), on_its_stream(nodes.backward)
        Plan.release_state = when_all_have_run(Plan.release_state)
        Plan.run = staticmethod(lambda *args, **kwargs: when_all_have_run(_result)(run(*args, **kwargs)))


def _result(value):
    return value.result() if isinstance(value, Future) else value
