"""Jobs on files. The client drives each one, so begin at `client`.

client     plans the job, and takes the workers through it
worker     maps, shuffles and reduces when the client asks
scheduler  keeps the job's workers, and tells the client how they are
protocol   the requests between them
"""
