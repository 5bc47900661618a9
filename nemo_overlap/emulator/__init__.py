"""An emulated GPU, on which Transformer Engine's, Megatron's and NeMo's real Python runs. A GPU run never loads it.

Only native code, CUDA and NCCL are stood in for. docs/emulator.md describes the two modes and their limits.
"""
