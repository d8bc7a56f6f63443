"""Round-trip scores, ablations, likelihoods and LLM judges."""
