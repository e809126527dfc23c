"""A prompt, its parts and its file."""
