"""Binds itself to the GPU whose number it is given, and prints the CPUs that it may then use."""

import json
import os
import sys

from nemo_overlap.node.binding import bind
from nemo_overlap.node.probe import probe

bind(probe().nearest[int(sys.argv[1])], os.sched_getaffinity(0))
print(json.dumps(sorted(os.sched_getaffinity(0))))
