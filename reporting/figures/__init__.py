"""Matplotlib figures. Only `canvas` imports Matplotlib; the other modules draw on a given figure."""
