"""Preflight: runs ranks of the real job, at full size, on the emulated GPU. See docs/preflight.md.

The caller's process only hands the job over and judges the traces. A worker imports NeMo once and forks the ranks.
"""
