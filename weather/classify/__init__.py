"""Sections 3.1 to 3.3 and 4.1 of "Beyond Accuracy": networks and colour baselines on a leak-free split."""
