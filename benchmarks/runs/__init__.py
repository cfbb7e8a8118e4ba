"""Whole calls of `fit` and `sweep`, each in a new process, as a user's program makes them."""
