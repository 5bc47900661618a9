"""Fiddle graphs: builds ours, reads any, and writes a plan into one."""

from importlib import import_module

from nemo_overlap.versions import require_supported

require_supported()
import_module("nemo.collections.llm")  # NeMo's overlap callback has a circular import, unless this comes first
