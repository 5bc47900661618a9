"""A rank's random-number generators, as bytes that `torch.load` reads with `weights_only`."""

import io
import random
from typing import Any

import numpy
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

State = dict[str, Any]


def capture() -> bytes:
    kind, words, *position = numpy.random.get_state()
    streams = get_cuda_rng_tracker().get_states()
    state = {
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(words).tolist(), *position),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        # A tracker that supports CUDA graphs holds generators, and the plain one holds their states.
        "streams": {name: each if torch.is_tensor(each) else each.get_state() for name, each in streams.items()},
    }
    torch.save(state, packed := io.BytesIO())
    return packed.getvalue()


def unpack(captured: bytes) -> State:
    state: State = torch.load(io.BytesIO(captured), weights_only=True)
    return state


def restore(state: State) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    torch.cuda.set_rng_state(state["cuda"])
    tracker = get_cuda_rng_tracker()
    streams = tracker.get_states()
    for name in streams.keys() & state["streams"].keys():
        if torch.is_tensor(streams[name]):
            streams[name] = state["streams"][name]
        else:
            streams[name].set_state(state["streams"][name])  # in place, since a graph may have registered it
    tracker.set_states(streams)
