"""A closed network and a real Dask cluster on one machine, for the benchmarks and the tests."""
