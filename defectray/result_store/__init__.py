"""The results store: Parquet data files, run records, change tracking and queries."""
