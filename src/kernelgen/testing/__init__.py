"""Tests an operator on every backend, with no accelerator."""
