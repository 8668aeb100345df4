"""The verdict on a classifier: one short file a check, and protocol.py to run them."""
