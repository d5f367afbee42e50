"""Showing results: plots, the HTML report, and W&B."""
