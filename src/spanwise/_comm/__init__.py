"""Process groups, and transfers between their ranks."""
