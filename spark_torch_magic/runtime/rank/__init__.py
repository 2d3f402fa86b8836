"""A rank: the process that runs the user's code.

A saved script under plain torchrun uses it too. May import `data`, `pickling`, `system` and `protocol`.
"""
