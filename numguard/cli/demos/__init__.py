"""Small runs that fail in plain torch and survive with numguard."""
