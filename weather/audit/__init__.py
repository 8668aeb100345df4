"""The explanation audit: its panel, the work for one case, and summaries of saved cases."""
