"""What rows can show about a model's fairness, and when they cannot be trusted to."""
