"""Input files and the output folder. Each module says whether the client or a worker runs it."""
