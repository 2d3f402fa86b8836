"""The code in a Spark barrier task, which owns that node's agent.

Runs in Spark's Python worker. May import every folder of the runtime but `warm`.
"""
