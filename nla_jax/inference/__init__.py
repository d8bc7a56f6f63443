"""Batched generation, activation extraction and patching."""
