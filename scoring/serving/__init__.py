"""A calibrated detector: fit it, save it, load it, and classify new rows with it."""
