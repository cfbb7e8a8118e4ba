"""One self-contained HTML page about a run."""

from purenet.train.report._write import write_report

__all__ = ["write_report"]
