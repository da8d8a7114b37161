"""Tabular input and output: CSV, TSV, JSON, Parquet and workbooks."""
