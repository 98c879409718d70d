"""The first half of a step: from a plan to final states, on one rank or many."""
