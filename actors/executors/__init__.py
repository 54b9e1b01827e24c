"""What runs activations."""
