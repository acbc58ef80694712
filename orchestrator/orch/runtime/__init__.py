"""Running jobs: node sessions, the job runner, the store and the log sinks."""
