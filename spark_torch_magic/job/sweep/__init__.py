"""Runs sweeps. A sweep is a job that has no ranks of its own, and runs a job for each trial. It may import `runner`."""
