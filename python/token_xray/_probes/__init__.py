"""The small models that a step is run on."""
