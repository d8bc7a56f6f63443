"""SFT and GRPO, the one loop that runs them, and the pipeline from a corpus to a scored NLA."""
