"""Coded shuffles of Dask DataFrames."""
