"""Quantized tables that are keyed by id, lie in one file, and take changes while they serve."""
