"""Reject inputs that would give a wrong result."""
