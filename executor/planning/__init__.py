"""What the cluster is like, which plan suits it, the proof, and each server's schedule.

Jobs on files and DataFrame shuffles both come through here, roughly in this order:

    workers, adaptive    list the workers, and have an adaptive cluster start enough of them
    survey               which files each worker holds
    measuring            how fast the workers and their network are: `probe` takes the readings,
                         and `estimates` makes sense of them
    assignment           the planner's plan for that cluster, and a worker for each server
    explicit             the same, for a plan that the user gave
    programs             the plan's proof, as steps for each server
    schedule             those steps, as a worker is sent them for each round

`adaptive` runs on the scheduler, `probe` and the end of `survey` on workers, and the rest on the
client. A *worker* is a Dask process, and a *server* is the part in a plan that a worker is given.
"""
