"""What the APIs share, so that none of them imports another."""
