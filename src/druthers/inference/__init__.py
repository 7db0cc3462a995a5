"""Generating episodes: a model's turns, with the user's tools run between them."""
