"""Regression, PCA and linear probes on activations."""
