"""Ways to get a byte stream to a shell on a node."""
