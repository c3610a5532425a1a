"""Samples that lie inside other files: tar shards, zip files and Parquet files, read at random through an index."""
