"""How the owner of a node gets an agent, from a warm process if it can, and talks to it.

Runs in the kernel for local ranks, and in a Spark task otherwise. May import `system` and `protocol`.
"""
