"""Random agents, a host that interrupts them, and an oracle that reads only their own trace."""
