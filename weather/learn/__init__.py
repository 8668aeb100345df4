"""Models, training, adaptation, baselines and metrics."""
