"""Reading a log as an auditor does."""
