"""Trains with the real NeMo and Megatron on CPU ranks. Never loaded in a GPU run."""
