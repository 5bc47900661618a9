"""A model of your own, as a factory that the `nemo` command finds when this file is named workspace.py:

nemo llm pretrain --factory my_13b --dryrun -y

On GPUs, train in nvidia/nemo:25.11, from NVIDIA's NGC registry; see docs/launching.md.
"""

import nemo_run as run
from nemo.collections import llm
from nemo.collections.llm.gpt.model.llama import Llama3Config

from nemo_overlap import check, with_overlap


@run.cli.factory(target=llm.pretrain)
def my_13b(num_nodes: int = 4) -> run.Partial:
    recipe = llm.llama3_8b.pretrain_recipe(num_nodes=num_nodes)
    recipe.model.config = run.Config(
        Llama3Config,
        num_layers=40,
        hidden_size=5120,
        ffn_hidden_size=17920,
        num_attention_heads=40,
        seq_length=8192,
    )
    return with_overlap(recipe, layout="auto")


if __name__ == "__main__":
    print(check(my_13b(), gpu="h100"))
