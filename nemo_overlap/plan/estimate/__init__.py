"""Estimates of memory and step time from a job's shape and the hardware table. Method: docs/planner.md."""
