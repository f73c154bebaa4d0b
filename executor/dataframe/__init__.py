"""Coded shuffles of Dask DataFrames.

A shuffle is part of a lazy graph. Its *start* task asks the client to run a coded job, whose
mappers compute the input partitions themselves and whose reducers leave the rows in an *inbox* on
their worker. Each *output* task then reads its rows there.

    small tables --> start ------------------------------+--> outputs --> the rest of the query
                       |                                 |
    partitions --> transfers --> barrier ----------------+

Transfers are for an input that mappers cannot compute, such as a persisted frame. They send each
row once, to the same inboxes.
"""
