"""Running jobs: the server's service, a job's runner, and an attempt's scope."""
