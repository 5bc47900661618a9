"""Sets CUDA_DEVICE_MAX_CONNECTIONS=1 at the moment that it is given, and prints whether streams then wait in line.

One stream gets a long kernel and a second one behind it. With one connection, that second kernel blocks the only queue,
and work that other streams were given later cannot pass it. With more connections it can.
"""

import json
import os
import sys

LONG_CYCLES = 4 * 10**9  # about two seconds; only the order of events is observed


def reached(moment):
    if moment == sys.argv[1]:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


def streams_wait_in_line(torch):
    busy, *others = (torch.cuda.Stream() for _ in range(5))  # several, since two may share one of the eight queues

    def launch(stream, cycles):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
        return stream.record_event()

    for stream in (busy, *others):  # a first launch loads the kernel, which may wait for the whole GPU
        launch(stream, 1)
    torch.cuda.synchronize()

    long_one = launch(busy, LONG_CYCLES)
    launch(busy, 1)
    short_ones = [launch(stream, 1) for stream in others]
    assert not long_one.query(), "The long kernel ended before the others were launched, so their order says nothing."
    while not any(event.query() for event in short_ones):
        pass
    return long_one.query()


def main():
    from nemo_overlap.node.probe import probe

    probe()
    reached("after our probe")
    import torch

    reached("after import torch")
    torch.cuda.is_available()
    reached("after torch.cuda.is_available()")
    torch.ones(1, device="cuda").item()
    reached("after the context exists")
    print(json.dumps(streams_wait_in_line(torch)))


if __name__ == "__main__":
    main()
