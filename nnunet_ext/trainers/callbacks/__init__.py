"""Components that the training loop notifies, each with its own state."""
