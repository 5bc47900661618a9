"""A ConfigContainer as a user would write it, of a small Llama."""

import torch
from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.training import config as bridge

LAYERS = dict(num_layers=4, hidden_size=64, num_attention_heads=8, ffn_hidden_size=256, normalization="RMSNorm")
LAYERS |= dict(add_bias_linear=False, gated_linear_unit=True, activation_func=torch.nn.functional.silu)
LAYERS |= dict(gradient_accumulation_fusion=True, hidden_dropout=0.0, attention_dropout=0.0)
ENDS = dict(vocab_size=256, seq_length=32, position_embedding_type="rope", share_embeddings_and_output_weights=False)
PIPELINE = dict(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)


def own_config(*, provider=True, comm_overlap=None, steps=6, precision=None, **layers):
    layers = LAYERS | layers
    resets = dict(reset_attention_mask=False, reset_position_ids=False, eod_mask_loss=False)
    decays = dict(start_weight_decay=0.1, end_weight_decay=0.1)
    return bridge.ConfigContainer(
        model=GPTModelProvider(**layers, **ENDS)
        if provider
        else GPTModelConfig(transformer=TransformerConfig(**layers), **ENDS),
        train=bridge.TrainingConfig(train_iters=steps, global_batch_size=16, micro_batch_size=2),
        validation=bridge.ValidationConfig(eval_iters=0, eval_interval=100),
        mixed_precision=precision,
        optimizer=bridge.OptimizerConfig(lr=1e-2, min_lr=1e-3, use_distributed_optimizer=True),
        scheduler=bridge.SchedulerConfig(lr_decay_style="constant", override_opt_param_scheduler=True, **decays),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=bridge.GPTDatasetConfig(
            seq_length=32, random_seed=1, split="900,50,50", dataloader_type="single", **resets
        ),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=255),
        checkpoint=bridge.CheckpointConfig(),
        logger=bridge.LoggerConfig(),
        comm_overlap=comm_overlap,
    )
