"""Proving a log."""
