"""Spark rows on their way to a rank: `dealer` writes a node's shards, and `shard` reads one.

The owner writes, and ranks read. May import `system` and `protocol`.
"""
