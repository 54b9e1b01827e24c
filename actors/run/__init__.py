"""What an agent calls, and the history that its attempts retrace."""
