"""purenet beside its peers: `python -m benchmarks`.

`_contest` gives worker processes turns, and knows nothing of what they compute. Each table is a
folder of contenders on top of it; `step` is the training step.
"""
