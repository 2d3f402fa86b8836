"""The classes that replace those of pyspark and spark-tensorflow-distributor."""
