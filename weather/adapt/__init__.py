"""The second paper: its method in adda.py, and beside it our own ways to adapt and choose without labels."""
