"""The converter, which turns a job's data into the trainer's parquet files."""

VERSION = 2
"""Part of each converted data set's name in the cache. Raise it whenever a change could give other rows."""
