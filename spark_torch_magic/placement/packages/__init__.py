"""`--pip`: chooses the packages that executors lack, and packs them into an archive for the executors' platform.

May import what `placement` may.
"""
