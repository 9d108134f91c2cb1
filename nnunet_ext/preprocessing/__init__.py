"""Plans to a recipe or a budget, and the fast preprocessor."""
