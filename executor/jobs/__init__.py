"""Jobs: what one is, the built-in ones, and how a user's code reaches a worker and runs there."""
