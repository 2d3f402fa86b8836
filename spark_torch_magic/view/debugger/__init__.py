"""The debugger's end in the notebook: the prompt of paused ranks, and `%debug` after a failure.

Runs on the kernel's main thread, and may import what `view` may.
"""
