"""What a heavy team, A, does to a quiet one, B, on one gateway.

    python -m bench.neighbours [CASE...]

For each case a fresh gateway serves B alone, and then B beside A. B sends 12 KB calls at a fixed rate. A runs
in a process of its own, with a provider of its own, so that making its load doesn't delay B's clock.
"""
