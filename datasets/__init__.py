"""Image data sets, their partitions, class splits and outliers."""
