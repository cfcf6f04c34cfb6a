"""Conversions and PyTorch plumbing that every other package uses."""
