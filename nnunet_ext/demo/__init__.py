"""A short end-to-end run on synthetic scans."""
