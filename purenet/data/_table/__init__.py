"""CSV and TSV files: a picture's pixels, and perhaps its label, in each row."""

from purenet.data._table._read import read_table

__all__ = ["read_table"]
