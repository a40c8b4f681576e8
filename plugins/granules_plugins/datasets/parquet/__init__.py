"""Parquet files. Only `dataset` and `places` may be imported without pyarrow."""
