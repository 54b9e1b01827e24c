"""One graph as an HTML page."""
