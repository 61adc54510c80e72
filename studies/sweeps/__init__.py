"""`oracle sweep`: a grid of training runs."""
