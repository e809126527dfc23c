"""The command line. It is the only part of bbt that prints."""
