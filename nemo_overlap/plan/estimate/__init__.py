"""Predictions of memory and step time. Estimates, never measurements."""
