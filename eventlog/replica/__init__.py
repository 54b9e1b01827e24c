"""A log that outlives its machine: each commit goes to an object store first."""
