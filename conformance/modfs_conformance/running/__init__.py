"""Running checks in a worker process, and finding out what went wrong there."""
