"""Runs a submission to its end, and keeps all that is known about it: state, logs, metrics and results.

Runs in the kernel, mostly on the job's own thread. May import `cell`, `placement` and all that they may, but no view.
"""
