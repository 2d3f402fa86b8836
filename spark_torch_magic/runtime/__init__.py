"""All that runs on a node. It travels to executors, so it imports nothing from above."""
