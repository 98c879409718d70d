"""Recurrent layers: a convolution, then a rule by token or by block, then a gated norm."""
