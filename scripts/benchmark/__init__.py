"""The benchmark's workloads, their nla_jax and PyTorch implementations, and H100 estimates."""
