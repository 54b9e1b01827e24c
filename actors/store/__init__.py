"""The store actor, beside the pure core that decides its commands."""
