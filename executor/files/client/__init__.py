"""The part of a job on files that runs in the caller's process. It tells the workers what to do.

`api` takes the call, and `driver` runs the job to its end. Read those two first, and then `state`,
which all the rest share. A job goes through them in this order:

    automatic      chooses a plan, if the user has given none
    cutting        cuts the input into batches and rounds
    start          has the workers join, and samples the input
    attempt_setup  tells each server its schedule
    attempt        takes the servers through the rounds: map, send, decode
    slow_servers   meanwhile has the others send for a slow server that lags
    reducing       reduces, and commits the output

All the while `supervisor` watches for a server that is lost, and `recovery` then makes a new plan.
`measure` is no part of a job: it serves the command of that name.

A *worker* is Dask's process, and a *server* is the place in the plan that it fills. A *run* is one
job from start to end. It makes one *attempt* at the shuffle, and another whenever its plan or its
transport must change. An attempt goes in *rounds* and *waves*: see `protocol.WorkDivision`.

A slow server is *optional* if the others can back it up, by sending in its place. That needs no new
attempt. The others are *essential*: the job waits for them, or gives them up as lost.
"""
