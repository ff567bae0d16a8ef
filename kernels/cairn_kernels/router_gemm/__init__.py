"""The MoE gate's matrix product, for small batches."""
