"""Where each piece of a graph's work stands.

The store, the coordinator, the readiness view and `verify` all run this one fold.
"""
