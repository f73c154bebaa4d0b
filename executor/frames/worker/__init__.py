"""What runs on a worker. Start at `tasks`, which has all that a query's graph calls.

tasks     split, barrier, output, and the copies of a placed frame
barrier   choosing the rows that count, and checking them
plan      carrying out a coded plan
reading   fetching an output's rows ahead of its task
shuffle   the rows that one worker holds, and its answers to the others
routing   which output each row goes to, by the hashes in `hashing`
blocks    cutting and joining rows, which `codec` has turned into bytes
"""
