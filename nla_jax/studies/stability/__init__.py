"""Studies that compare training runs."""
