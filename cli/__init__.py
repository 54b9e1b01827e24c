"""The `graphfold` command."""
