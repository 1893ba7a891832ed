"""numguard."""
