"""The vision families' towers, in plain PyTorch."""
