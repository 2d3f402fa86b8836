"""Jobs that another process runs: the socket on which each process takes requests, and the kernel's side of it.

May import `job/runner` and all that it may.
"""
