"""A run: its options, plan, folder and result."""
