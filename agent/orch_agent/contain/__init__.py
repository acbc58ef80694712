"""Keeping hold of every process of an attempt, and ending them."""
