"""Tools with which a model supervises a graph, for any library or protocol that calls tools."""

from .toolbox import Tool, graph_tools

__all__ = ["Tool", "graph_tools"]
