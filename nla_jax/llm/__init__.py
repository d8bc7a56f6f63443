"""Clients for the language models that act as teachers, judges and editors."""
