"""Makes the values that the notebook asked for whole and plain, and writes them.

Runs in a rank, after the user's code. May import what `rank` may.
"""
