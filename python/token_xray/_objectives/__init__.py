"""The closed forms, and the batches that come with an objective."""
