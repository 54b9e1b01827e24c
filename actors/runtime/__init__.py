"""What the actors run on: the base actor, replies, threads and timers."""
