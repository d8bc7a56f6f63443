"""Teachers that label activations for the SFT warm start."""
