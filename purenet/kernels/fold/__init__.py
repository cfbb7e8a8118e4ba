"""The elementwise left fold, `combine`."""
