"""Torch operators in C++, for a process that has no Python."""
