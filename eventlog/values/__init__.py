"""Writing typed values as JSON, reading them back, and comparing the two."""
