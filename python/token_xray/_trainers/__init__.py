"""Replays a configured transformers or TRL trainer on a probe."""
