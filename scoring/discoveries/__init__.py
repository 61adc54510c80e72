"""`discover`: find, count and cluster the rows of unknown classes in an unlabelled batch."""
