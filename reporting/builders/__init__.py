"""Build the document of each type of result."""
