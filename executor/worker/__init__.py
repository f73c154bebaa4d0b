"""Code that runs on a Dask worker: map, encode, decode, store and reduce."""
