"""The second half of a step: from final states to tokens."""
