"""Measures graphfold beside its peers. Run `python -m bench --help`."""
