"""The 22 queries of TPC-H in plain Dask, as a test that was not designed around our shuffle."""
