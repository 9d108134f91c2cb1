"""Training and comparing several trainers on the same folds."""
