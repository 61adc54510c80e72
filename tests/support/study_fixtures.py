"""A small sweep that several test modules share."""

SWEEP_STUDY = """
datasets = ["digits"]
objectives = ["softmax", "bce"]
known = ["neal:0", "neal:1"]
epochs = 1
detectors = ["max-logit", "oracle-linear"]

[published.softmax]
max-logit = [0.776, 0.026]
"oracle-linear@oracle-rep" = 0.98
"""
