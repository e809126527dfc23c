"""Adapters between bbt and the models that it queries."""
