"""What runs on a compute node before torch is imported."""
