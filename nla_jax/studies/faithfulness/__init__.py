"""Studies of whether explanations are true of their passages, and of the effect on FVE."""
