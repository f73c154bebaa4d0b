"""Code that runs in the user's process: the API, supervision and the report."""
