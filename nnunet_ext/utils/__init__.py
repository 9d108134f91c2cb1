"""Errors, atomic writes, locks, progress, thread pools and the CPU count."""
