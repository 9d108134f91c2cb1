"""Builds a model's networks, and selects the runtime that computes the logits of its tiles."""
