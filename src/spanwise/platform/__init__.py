"""What a device is, and what can run on it. Nothing here is public yet."""
