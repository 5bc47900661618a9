"""What runs inside the trainer."""
