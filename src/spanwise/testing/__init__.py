"""Helpers for testing programs that use Spanwise."""

from spanwise.testing._ranks import run_ranks

__all__ = ["run_ranks"]
