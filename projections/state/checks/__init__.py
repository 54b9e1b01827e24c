"""Whether an event may come next, for the store before a commit and for verify after it."""
