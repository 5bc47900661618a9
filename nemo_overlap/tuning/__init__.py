"""Measures ways to run a job, inside one allocation, and keeps the fastest. docs/tuning.md describes it."""
