"""Draft heads: one trained layer that guesses a model's next tokens from its hidden states."""
