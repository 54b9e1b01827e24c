"""Running agents on a Ray cluster."""
