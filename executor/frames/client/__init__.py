"""What runs in the user's process, while Dask optimises a query. Start at `query`.

query      finds Dask's shuffles, and replaces each
inputs     which workers could compute each partition that is shuffled
choice     whether a shuffle gets a plan, and which
fitting    which partitions go in which of the plan's batches
building   makes the expressions that replace a shuffle
traversal  walks, rebuilds and fuses a query's expressions
placing    `executor.place`
reports    hears how each shuffle went
"""
