"""Decisions, as state machines with no I/O and no clock."""
