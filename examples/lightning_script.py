"""The callback in a plain Lightning script, without NeMo-Run. On a node with two GPUs:

    CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc-per-node 2 examples/lightning_script.py

Blackwell wants 32 there. The callback says so if the value is wrong.

On GPUs, train in nvidia/nemo:25.11, from NVIDIA's NGC registry; see docs/launching.md.
"""

import torch
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer

from nemo_overlap import CommOverlapCallback  # in place of NeMo's MegatronCommOverlapCallback


def main(tp_comm_overlap: bool = True, hidden: int = 2048, tokens: int = 2048) -> nl.Trainer:
    data = llm.MockDataModule(tokens, NullTokenizer(1023), micro_batch_size=1, global_batch_size=4, num_workers=0)
    shape = dict(num_layers=4, hidden_size=hidden, ffn_hidden_size=4 * hidden, num_attention_heads=16)
    config = llm.GPTConfig(**shape, seq_length=tokens, hidden_dropout=0.0, attention_dropout=0.0)
    trainer = nl.Trainer(
        accelerator="gpu",
        devices=2,
        max_steps=10,
        limit_val_batches=0,
        enable_checkpointing=False,
        logger=False,
        strategy=nl.MegatronStrategy(tensor_model_parallel_size=2, sequence_parallel=True),
        plugins=nl.MegatronMixedPrecision("bf16-mixed", params_dtype=torch.bfloat16),
        callbacks=[CommOverlapCallback(tp_comm_overlap=tp_comm_overlap)],
    )
    trainer.fit(llm.GPTModel(config, tokenizer=data.tokenizer), data)
    return trainer


if __name__ == "__main__":
    main()
