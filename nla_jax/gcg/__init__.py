"""Greedy coordinate gradient (GCG) search for token swaps that improve an explanation's score."""
