"""What the cluster is like, which plan suits it, the proof, and each server's duties.

Jobs on files and DataFrame shuffles both come through here, in this order:

    workers, adaptive    list the workers, and have an adaptive cluster start enough of them
    survey               which files each worker holds
    measuring            how fast the workers and their network are, by `probe` and `figures`
    assignment           the planner's plan for that cluster, and a worker for each server
    explicit             the same, for a plan that the user gave
    programs             the plan's proof, as steps for each server
    schedule             those steps, as the duties that a worker is sent

All is on the client, but for `adaptive` (scheduler), `probe` and the end of `survey` (workers).
"""
