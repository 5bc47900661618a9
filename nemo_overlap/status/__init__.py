"""How a run is doing, and why it failed, from the files in its folder. Nothing here imports torch."""
