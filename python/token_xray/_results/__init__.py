"""What measurements return, with their checks and assertions."""
