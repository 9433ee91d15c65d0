"""Spreads a model over ranks: FSDP, tensor parallelism and context parallelism."""
