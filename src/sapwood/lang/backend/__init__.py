"""What programs run on. A vendor's SDK is imported when its backend is made."""
