"""Products with any matrix that is held as planes of words, and widened on its way to them."""
