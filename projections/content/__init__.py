"""Users' content: handoffs, prompts, failures and the timeline."""
