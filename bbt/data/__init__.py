"""Rows: reading them, finding their labels and splitting them."""
