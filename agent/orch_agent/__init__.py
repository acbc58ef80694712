"""The part of orch that runs on nodes. Standard library only, Python 3.9+; it never imports `orch`."""
