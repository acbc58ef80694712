"""Tasks that have an owner, and threads for work that can block."""
