"""One renderer for each output format. A renderer takes a `Document`, and returns a string."""
