"""The decoder shared by all model families, with activation hooks, LoRA and log-probabilities.

Axis names in shape annotations: B batch, T query length, S key length, D hidden size, F MLP size,
N query heads, K KV heads, H head size, V vocabulary, L layers, G groups of consecutive rows,
P selected positions, C captured layers.
"""
