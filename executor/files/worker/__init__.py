"""The part of a job on files that runs on a Dask worker. It acts only when it is asked.

plugin     answers each request of `executor.files.protocol`; read it first
server     maps, holds values and reduces, and lasts for the whole run
attempt    encodes, sends and decodes, and lasts for one attempt
activity   tells the scheduler what a user's code is doing
trial      times a job on a little input, before there is a plan
"""
