"""GRPO for the AV, with AR co-training."""
