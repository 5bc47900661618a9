"""Checks one of NeMo's own recipes, before and after `with_overlap`. Needs no GPU.

On GPUs, train in nvidia/nemo:25.11, from NVIDIA's NGC registry; see docs/launching.md.
"""

from nemo.collections import llm

from nemo_overlap import check, with_overlap

if __name__ == "__main__":
    recipe = llm.llama3_70b.pretrain_recipe(num_nodes=8, performance_mode=True)
    print("As NeMo has it, on B200:", *check(recipe, gpu="b200").findings, sep="\n")

    recipe = with_overlap(recipe)  # submit it with plugins=[PerfEnvPlugin()]
    print("\nWith overlap:", check(recipe, gpu="b200"), sep="\n")
