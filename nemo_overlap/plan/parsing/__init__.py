"""From text and files, as people write them, to clean values."""
