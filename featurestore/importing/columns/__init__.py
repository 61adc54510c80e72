"""Decide from its values what a column is: a key, labels, a group or a feature."""
