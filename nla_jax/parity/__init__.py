"""Compare nla_jax with a PyTorch reference on the same texts."""
