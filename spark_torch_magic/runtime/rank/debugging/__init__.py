"""The debugger's end on a rank: live prompts, and copies of a failed rank's frames.

May import what `rank` may. Nothing here needs IPython.
"""
