"""The `nemo-overlap` command."""
