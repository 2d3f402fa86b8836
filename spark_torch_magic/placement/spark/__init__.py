"""Ranks in Spark barrier tasks. Only `session` knows classic Spark from Spark Connect."""
