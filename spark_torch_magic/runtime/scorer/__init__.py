"""Runs in Spark's ordinary Python workers, and scores rows for `predict`. May import `rank` and all below it."""
