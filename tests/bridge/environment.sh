#!/usr/bin/env bash
# Builds the environment of docs/bridge.md in the folder $1. A test holds the two texts together.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PIP_CONSTRAINT=tests/bridge/constraints.txt PIP_QUIET=1 PATH="$(realpath -m "$1")/bin:$PATH"

micromamba create -q -y -p "$(realpath -m "$1")" -c conda-forge python=3.12 pytorch-cpu=2.13 pip
pip install --no-deps megatron-bridge==0.6.2 megatron-core==0.19.2 triton
pip install 'transformers>=5.8,<=5.12.1' peft datasets accelerate diffusers einops tensorboard 'hydra-core<1.4' regex
pip install nvidia-modelopt onnx six
pip install 'nemo-run>=0.11,<0.12' 'leptonai<0.28' msgspec nvidia-ml-py shtab
pip install --no-deps --editable .
pip install pytest
