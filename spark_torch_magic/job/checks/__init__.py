"""Compares what the ranks have observed, and names the classic mistakes. A false alarm is worse than a miss.

Runs on the job's thread, and may import what `job` may.
"""
