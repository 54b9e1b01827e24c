"""What the actors, runs and processes say to each other. Data only."""
