"""The store's own interface, for hosts with a runtime of their own."""
