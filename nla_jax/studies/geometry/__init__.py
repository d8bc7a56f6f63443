"""Studies of how much of an activation a round trip preserves, and of transfer between models."""
