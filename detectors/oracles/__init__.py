"""Oracles: classifiers that are trained on labelled unknown rows."""
