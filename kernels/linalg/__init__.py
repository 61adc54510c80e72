"""Products, reductions, moments and the solvers built on them."""
