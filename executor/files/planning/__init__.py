"""Choose the plan of a job on files. This runs on the client."""
