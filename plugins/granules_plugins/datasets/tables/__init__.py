"""What the readers of tables share: typed columns, the source column and Arrow batches."""
