"""Building, opening and saving models; their inputs; inference; and the one training loop."""
