"""What runs in the user's process: rewriting queries, choosing plans and running the jobs."""
