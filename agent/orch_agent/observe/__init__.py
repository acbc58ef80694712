"""Following the ranks: their output, their probes and how they end."""
