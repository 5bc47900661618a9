"""What a Megatron job needs under NeMo and under Megatron-Bridge alike. It imports neither."""
