"""Metrics, confidence intervals, the headroom, and totals over stores."""
