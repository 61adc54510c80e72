"""What to do about a headroom: the gain from labelling unknown rows, and the next steps."""
