"""A stand-in for the NVIDIA driver. Names and sizes are those that real drivers print."""

import subprocess
from itertools import cycle, islice
from pathlib import Path

ANSWERS = {
    "a100": (8, 0, 81920, "NVIDIA A100-SXM4-80GB"),
    "h100": (9, 0, 81559, "NVIDIA H100 80GB HBM3"),
    "b200": (10, 0, 183359, "NVIDIA B200"),
    "gb200": (10, 0, 189471, "NVIDIA GB200"),
    "future": (13, 0, 300000, "NVIDIA X900"),
}


def _mask(numbers):
    return f"{sum(1 << number for number in set(numbers)):x}"


class Driver:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        source = Path(__file__).with_name("nvml.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", self.folder / "libnvidia-ml.so.1", source], check=True)
        self.env = {"LD_LIBRARY_PATH": str(self.folder), "FAKE_DRIVER": str(self.folder)}

    def answer(self, gpu, node="default", count=8, fabric=0, fault="none", near=(), nvlink=0):
        """Returns the variables under which a process sees this driver.

        `gpu` is a key of ANSWERS, or such an answer. `nvlink` is the size of the runs of GPUs that NVLink joins.
        `near` has the CPUs and the memory nodes of each GPU, and is repeated if it is shorter than the count.
        """
        major, minor, memory, name = ANSWERS[gpu] if isinstance(gpu, str) else gpu
        lines = [f"{count} {major} {minor} {memory} {fabric} {nvlink} {fault} {name}"]
        lines += [f"{_mask(cpus)} {_mask(nodes)}" for cpus, nodes in islice(cycle(near), count)]
        (self.folder / node).write_text("\n".join(lines) + "\n")
        return self.env
