"""Preparing a node, and starting its ranks."""
