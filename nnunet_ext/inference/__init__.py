"""Segmenting new scans, and exporting models."""
