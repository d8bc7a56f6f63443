"""Studies that patch activations into the base model, and score its continuation."""
