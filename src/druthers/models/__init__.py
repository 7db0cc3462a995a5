"""Chat templates, loading, generation and log-probabilities."""
