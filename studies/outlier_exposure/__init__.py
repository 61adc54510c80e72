"""`oracle exposure`: the effect of each outlier class."""
