"""Makes the ranks' calls on the trackers that are open in the notebook, so that only the kernel needs to reach them.

May import what `job` may. The ranks' side is `runtime/rank/tracking`.
"""
