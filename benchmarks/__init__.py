"""purenet beside its peers: `python -m benchmarks`.

`_contest` gives worker processes turns, and knows nothing of what they compute. On top of it,
`step` times the training step, `ops` single ops, `sprint` the way to 99%, `runs` imports and whole
calls of `fit` and `sweep`, and `files` the reading of data. A section is a function that yields
pages of tables; `_command` lists them.
"""
