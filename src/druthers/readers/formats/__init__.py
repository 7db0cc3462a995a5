"""One small reader per log format. Each turns a row into samples and scores."""
