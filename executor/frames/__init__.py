"""Shuffles of Dask DataFrames. Dask computes, and we move the rows.

    partition --> split --+               +--> output --> the rest of the query
    partition --> split --+--> barrier ---+--> output -->
    partition --> split --+               +--> output -->

A *split* sorts a partition's rows by their output partition, and leaves them on its worker. Its
result is only a receipt. The *barrier* has the workers count the rows that the receipts name.
Each *output* then fetches its rows from those workers, while the next outputs' are on their way.

Coding is added to this. Several workers then split each partition, and the barrier has them run a
proved plan, which brings the rows to the outputs' workers beforehand. If the plan cannot run, the
outputs fetch their rows as they would have without it.

`client/` rewrites a query while Dask optimises it, and has no part in running it. `scheduler/`
knows which workers hold rows, and `worker/` has the tasks.
"""
