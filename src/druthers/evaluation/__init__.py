"""Calibrated estimates and the verdict."""
