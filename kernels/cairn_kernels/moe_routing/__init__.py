"""From the gate's logits to experts and their weights."""
