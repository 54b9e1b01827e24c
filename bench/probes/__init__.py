"""The functions that take measurements. Each call gets a process of its own.

A probe takes an empty directory and keyword arguments that JSON can carry, and returns figures
by name. It raises if the work that it measured was not done.
"""
