"""`resumable`: saves a training loop's state and place, and goes on from there.

Runs in a rank, a saved script or a plain cell, and may import what `rank` may.
"""
