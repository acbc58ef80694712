"""All access to $ORCH_HOME. Code on the event loop uses only `store.Store` and `journal.Journal`, which never block."""
