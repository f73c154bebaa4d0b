"""The one way to move bytes between workers, for files and for DataFrames. It runs on workers."""
