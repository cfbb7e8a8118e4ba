"""purenet beside its peers: `python -m benchmarks`.

`_contest` gives worker processes their turns, and knows nothing of what they compute. A section is
a function that runs contests and yields pages of Markdown tables; `_command` lists the six. The
workers use only purenet's public API.
"""
