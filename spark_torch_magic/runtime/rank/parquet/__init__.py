"""`ParquetData` and its loader: ties `data/parquet` to this process's rank, its notices and torch's DataLoader."""
