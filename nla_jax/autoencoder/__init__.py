"""The verbalizer (AV), the reconstructor (AR), the pair of them, and its score."""
