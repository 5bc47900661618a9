"""Turns profiler traces and run records into tables and a page. Needs neither torch nor NeMo."""
