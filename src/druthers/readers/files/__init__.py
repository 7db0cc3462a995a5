"""Rows out of files: JSON, CSV, Parquet and Inspect archives, plain or compressed."""
