"""Plain PyTorch. It defines what is right, and runs on any device."""
