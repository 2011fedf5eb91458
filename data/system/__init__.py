"""Files, budgets, progress and the machine's resources."""
