"""Rows in Redis or Valkey."""

from kernelgen.stores.server.store import ServerStore

__all__ = ["ServerStore"]
