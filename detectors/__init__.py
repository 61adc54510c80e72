"""Detectors and oracles: each fits a state, and scores batches of rows with it.

`base` defines what they receive, `registry` lists them, and each family has one module.
"""
