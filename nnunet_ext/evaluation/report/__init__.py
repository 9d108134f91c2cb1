"""Renders a summary as an HTML page, a LaTeX table and terminal output."""
