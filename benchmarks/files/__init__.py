"""Streaming and loading, from files of the bundled sample's digits in a temporary folder."""
