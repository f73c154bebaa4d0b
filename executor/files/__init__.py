"""Jobs on files. Start at `client`, which drives them by the requests in `protocol`."""
