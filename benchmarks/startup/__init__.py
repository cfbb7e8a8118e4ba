"""What a program pays once: imports, compilation and a run folder."""
