from ..audit.graphs import load_progress as load_graph

__all__ = ["load_graph"]
