"""What is due, and who goes next."""
