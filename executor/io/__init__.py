"""A job's input files and its output folder, on disks or at URLs.

    Input    listing      finds the files, on the client and on every worker
             inputs       deals them to a plan's batches, on the client
             ranges       the ranges of files that a batch is made of
             readers      read whole records from ranges, on a worker
             tables       CSV
             compression  gzip and its like
             storage      one file's version and bytes

    Output   commit       the client's steps, which publish all of an output or none
             output       the folder on one worker
             staging      the state of a commit, kept in the folder itself
             stores       the operations on a disk, and at a URL
             results      the parts, `_SUCCESS` and `read_output`

Both use `urls`, which keeps passwords out of messages.
"""
