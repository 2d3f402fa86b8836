"""Where ranks run: on this machine or in Spark barrier tasks."""
