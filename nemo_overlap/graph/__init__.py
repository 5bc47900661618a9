"""Fiddle graphs: builds ours, reads any, and writes a plan into one."""
