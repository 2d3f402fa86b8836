"""Turns a cell, a function or a file into a `Submission`.

Runs in the kernel. May import `placement`, `settings`, `versions`, `errors` and `runtime`.
"""
