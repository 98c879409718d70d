"""The operations that models and the sampler are made of: one interface, several backends."""
