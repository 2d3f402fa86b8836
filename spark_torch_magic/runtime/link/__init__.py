"""The live link between the kernel and each Spark task.

Runs at both ends, and in the relay beside Spark's driver. May import `system` and `protocol`.
"""
