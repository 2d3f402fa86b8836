"""Stands in on a rank for the trackers that are open in the notebook, and carries their calls there.

May import what `rank` may. The kernel's side is `job/trackers`.
"""
