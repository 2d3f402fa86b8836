"""Tables on a node: how columns become batches, and how a rank's values become columns.

For `--data`, the agent's owner writes Spark's rows to a file for each rank with `ShardWriter`, and `Shard` reads one.
`parquet/` streams files instead. `outputs` and `table_columns` serve `predict` and `--out-table`.
May import `system` and `protocol`.
"""
