"""Looking after hosts: `orch check`, `orch clean` and `orch drill`."""
