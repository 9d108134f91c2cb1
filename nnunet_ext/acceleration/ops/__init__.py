"""The accelerated operations and their implementations."""
