"""The parts of `druthers run`."""
