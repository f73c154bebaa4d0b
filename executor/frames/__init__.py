"""Shuffles of Dask DataFrames. Dask computes, and we move the rows.

    partition --> split --+               +--> output --> the rest of the query
    partition --> split --+--> barrier ---+--> output -->
    partition --> split --+               +--> output -->

A *split* task sorts a partition's rows by their output partition, and leaves them on its worker,
where Dask cannot see them. Its result only says where they are. The *barrier* task has the
workers count the rows of all the splits. Each *output* task then fetches its own rows.

A coded shuffle has several *replicas* of each split, on different workers. Its barrier also has the
workers run a proved plan, which *delivers* the rows to the outputs' workers beforehand. If the plan
cannot run, the outputs fetch their rows as they would have without it.

A join is one shuffle with two *sides*, so that their matching partitions end on one worker.

    api          the functions that users call
    hook         wraps Dask's optimiser
    client/      replaces a query's shuffles with our `expressions`, which make the tasks
    worker/      runs the tasks, and holds the rows
    scheduler/   gives each output a worker, and has lost rows made again
    protocol     what those three send each other
"""
