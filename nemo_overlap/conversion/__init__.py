"""Converts weights between Hugging Face's form and NeMo's checkpoints, without a GPU.

NeMo's converters name the weights of Transformer Engine's layers, so they run on the emulated GPU.
"""
