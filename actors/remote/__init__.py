"""Serving a log to other processes, and their client."""
