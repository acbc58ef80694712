"""orch: a launcher for multi-node training that ends cleanly whatever fails."""

__version__ = "0.1.0"
