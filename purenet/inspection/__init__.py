"""Looking inside a model: shapes, values, graph and the compiled step."""

from purenet.inspection._summary import Summary, summary

__all__ = ["Summary", "summary"]
