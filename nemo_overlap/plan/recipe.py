"""Where the first release's example, compare_on_slurm.py, finds the recipes. Copies of it must keep working."""

from nemo_overlap.recipes import RECIPES

__all__ = ["RECIPES"]
