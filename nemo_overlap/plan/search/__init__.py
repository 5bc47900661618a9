"""Chooses a layout, by the rules and the estimates."""
