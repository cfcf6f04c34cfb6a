"""Runs a user's step on a probe, and reports to the core what it does."""
