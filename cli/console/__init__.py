"""The live console: what its screens show, what its buttons do, and its server."""
