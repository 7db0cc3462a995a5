"""Readers that turn users' files into samples and groups."""
