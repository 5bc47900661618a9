"""For a given layout: what is turned on and why, and what cannot run."""
