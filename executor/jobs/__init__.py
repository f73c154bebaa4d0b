"""Jobs: what one is, the built-in ones, and how a user's code reaches a worker and runs there.

base             `BlockJob`, which every job is
sort, wordcount  the built-in jobs
mapreduce        the job that a mapper and a reducer make
values, times    the types of its keys, values and results
shipping         finds the job on the client, and packs it for the workers
job_file         runs a job file's source, on the client and on each worker
runner           calls the job on a worker
"""
