"""What runs on a worker. Start at `tasks`.

tasks     split, barrier, output, and our other tasks
barrier   choosing one replica of each split, and checking that no row is missing
plan      carrying out a coded plan
reading   prefetching the rows of outputs
shuffle   the rows that one worker holds, and its answers to the others
routing   which output each row goes to, by the hashes in `hashing`
tables    cutting and joining rows, which `codec` has turned into bytes
"""
