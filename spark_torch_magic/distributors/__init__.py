"""The classes that replace those of pyspark and spark-tensorflow-distributor.

Runs in the kernel, or in a plain program. May import every folder but `magic`.
"""
