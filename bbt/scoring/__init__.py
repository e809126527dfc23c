"""From log-probabilities to losses, metrics and a verdict."""
