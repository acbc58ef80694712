"""Runs inside ranks, as the package `_orch_probe`. It must never print, raise, or slow the script.

It imports nothing at start-up that Python has not loaded or built in, and never imports torch.
"""
