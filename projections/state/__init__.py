"""A graph's state as data. The store, the coordinator, the readiness view and verify share it."""
