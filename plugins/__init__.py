"""What runs at submission."""
