"""Streams a table of Parquet files: `index` describes it, `dealing` shares out its rows, and `windows` reads them.

It knows nothing of jobs. `rank/parquet` builds `ParquetData` and its loader on it.
"""
