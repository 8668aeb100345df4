"""The HTML page and the terminal summary, made from saved records alone. Nothing here loads torch."""
