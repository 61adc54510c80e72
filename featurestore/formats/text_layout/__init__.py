"""Infer how a text table is laid out, from its first lines."""
