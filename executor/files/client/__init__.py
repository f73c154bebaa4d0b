"""The part of a job on files that runs in the caller's process. It tells the workers what to do.

`api` takes the call, and `driver` runs it to its end. Read those two first, and then `state`.

    before the shuffle   start, joining, reading, sizing, briefing
    the shuffle          attempt, graph, wire; for slow servers, pieces and sharing
    after it             reducing, report
    all the while        supervisor and stragglers notice a loss, and recovery replans

A *worker* is Dask's process, and a *server* is the place in the plan that it fills. A *run* is one
job from start to end. It makes one *attempt* at the shuffle, and another after each lost server.
An attempt goes through the input in *rounds*, so that mapping and sending overlap: see
`protocol.WorkShape`.

A slow server is *optional* if the others can do its work, and to do so is to *cover* for it. The
others are *essential*: the job waits for them.
"""
