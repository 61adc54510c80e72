"""Random forests and isolation forests."""
