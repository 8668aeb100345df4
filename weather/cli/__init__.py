"""Options, the `weather` commands, and every process-wide setting."""
