"""Input files and the output folder."""
