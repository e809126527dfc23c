"""Turns a saved prompt into files that work without bbt."""
