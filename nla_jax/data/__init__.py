"""Corpora, activation extraction, dataset files, splits and decontamination."""
