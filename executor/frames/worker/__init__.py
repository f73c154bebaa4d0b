"""What runs on a worker: routing and encoding rows, and the tasks of a shuffle."""
