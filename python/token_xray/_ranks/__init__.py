"""Starts ranks, supervises them, and exchanges their results."""
