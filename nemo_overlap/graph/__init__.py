"""Fiddle graphs: builds ours, reads any, and writes a plan into one."""

from nemo_overlap.versions import require_supported

require_supported()
