"""Atomic files, locks, hashing, parquet and resumable outputs."""
