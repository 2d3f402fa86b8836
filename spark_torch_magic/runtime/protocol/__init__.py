"""Every message between our processes, and nothing else.

Runs in all of them, and imports nothing else of ours.
"""
