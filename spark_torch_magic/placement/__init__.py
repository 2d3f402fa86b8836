"""Plans where ranks run, and opens gangs there: on this machine or in Spark barrier tasks.

Runs in the kernel. May import `settings`, `versions`, `errors` and `runtime`.
"""
