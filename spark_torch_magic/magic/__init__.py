"""The magics and their options.

Runs in the kernel. May import every folder but `distributors`.
"""
