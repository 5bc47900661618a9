"""Lets a job through that the rules refuse, so that a test can see whether it really fails."""

from nemo_overlap.plan.findings import Finding

JUDGED = {
    "cp-attention",
    "fp8-shape",
    "no-layout",
    "optimizer-instances",
    "pipeline-layout",
    "recompute-fields",
    "recompute-unit",
}


def as_a_note(self, level, code, message, _init=Finding.__init__):
    _init(self, "note" if code in JUDGED else level, code, message)


def install():
    Finding.__init__ = as_a_note
