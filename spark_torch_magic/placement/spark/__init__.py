"""Gangs in Spark barrier tasks. Only `session` knows classic Spark from Spark Connect.

Runs in the kernel, but for the functions in `bootstrap`, which Spark carries away. May import what `placement` may.
"""
