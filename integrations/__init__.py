"""Bridges to other agent libraries, built on graphfold's public interface alone."""
