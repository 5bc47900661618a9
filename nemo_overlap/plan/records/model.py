"""A model's shape: the numbers that decide its memory and its arithmetic."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Linear(NamedTuple):
    """A weight matrix, by its name in Megatron."""

    name: str
    inputs: int
    outputs: int
    split: str  # the side that TP cuts: "inputs", "outputs" or "none"

    def on_one_of(self, ranks: int) -> tuple[float, float]:
        """Returns the inputs and the outputs of one rank's slice."""
        return (
            self.inputs / (ranks if self.split == "inputs" else 1),
            self.outputs / (ranks if self.split == "outputs" else 1),
        )


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int  # of one expert, where there are experts
    vocab: int  # with padding
    gated_mlp: bool = False
    experts: int = 0
    experts_per_token: int = 0
    tied_embeddings: bool = False
    head_dim: int = 128
    # The embedding and the loss may each take a layer's place in the pipeline (126 + 2 layers over 8 stages).
    ends_count_as_layers: bool = False
    # False where these numbers do not describe the work (Mamba, an encoder): then nothing is estimated.
    is_standard_transformer: bool = True

    shared_ffn: int = 0  # the width of the experts that every token passes, together
    # In a model with experts, the layers that have an ordinary MLP. Those that do not come first are evenly spread.
    dense_layers: int = 0
    leading_dense_layers: int = 0
    dense_ffn: int = 0
    # Latent attention, where kv_rank is not 0. Queries and keys are then head_dim + rope_dim wide.
    kv_rank: int = 0
    q_rank: int = 0  # 0: the queries are not compressed
    rope_dim: int = 0
    value_dim: int = 0
    window: int = 0  # tokens that a windowed layer looks back
    windowed_layers: int = 0
    prediction_layers: int = 0  # of multi-token prediction, after the others

    @property
    def query_width(self) -> int:
        return self.heads * (self.head_dim + self.rope_dim)

    @property
    def output_width(self) -> int:
        """That of attention's output."""
        return self.heads * (self.value_dim or self.head_dim)

    @property
    def key_value_width(self) -> int:
        return (self.query_width + self.output_width) * self.kv_heads // self.heads

    @cached_property
    def attention_linears(self) -> tuple[Linear, ...]:
        """Lists them with the output's projection last."""
        hidden, projection = self.hidden, Linear("linear_proj", self.output_width, self.hidden, "inputs")
        if not self.kv_rank:
            return Linear("linear_qkv", hidden, self.query_width + self.key_value_width, "outputs"), projection
        queries = [Linear("linear_q_proj", hidden, self.query_width, "outputs")]
        if self.q_rank:
            queries = [
                Linear("linear_q_down_proj", hidden, self.q_rank, "none"),
                Linear("linear_q_up_proj", self.q_rank, self.query_width, "outputs"),
            ]
        return (
            *queries,
            Linear("linear_kv_down_proj", hidden, self.kv_rank + self.rope_dim, "none"),
            Linear("linear_kv_up_proj", self.kv_rank, self.heads * self.head_dim + self.output_width, "outputs"),
            projection,
        )

    def mlp_linears(self, width: int) -> tuple[Linear, Linear]:
        up = Linear("linear_fc1", self.hidden, width * (1 + self.gated_mlp), "outputs")
        return up, Linear("linear_fc2", width, self.hidden, "inputs")

    @cached_property
    def attention_parameters(self) -> int:
        """Counts those of one layer."""
        return sum(linear.inputs * linear.outputs for linear in self.attention_linears)

    @property
    def mlp_parameters(self) -> int:
        """Counts those of one layer's MLP, or of one expert."""
        return (3 if self.gated_mlp else 2) * self.hidden * self.ffn

    @property
    def shared_parameters(self) -> int:
        """Counts those of one layer's shared experts."""
        return (3 if self.gated_mlp else 2) * self.hidden * self.shared_ffn

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab * self.hidden
        return self.layer_parameters(self.experts) + embeddings

    def layer_parameters(self, experts: int) -> int:
        """Counts those of all layers, with so many experts in each."""
        layer = self.attention_parameters + self.shared_parameters + self.mlp_parameters * max(experts, 1)
        dense = self.dense_layers * self.all_dense().layer_parameters(0) // self.layers if self.dense_layers else 0
        joining = self.prediction_layers * 2 * self.hidden**2
        return (self.layers + self.prediction_layers - self.dense_layers) * layer + dense + joining

    def all_dense(self) -> "Model":
        """Returns the model whose every layer is like this one's dense layers."""
        without_experts = replace(self, experts=0, experts_per_token=0, shared_ffn=0, ffn=self.dense_ffn)
        return replace(without_experts, dense_layers=0, leading_dense_layers=0, prediction_layers=0)

    def mean_keys(self, seq_length: int) -> float:
        """Returns how many keys a query attends to, on average over tokens and layers."""
        reach = min(self.window, seq_length)
        windowed, share = reach - reach**2 / (2 * seq_length), self.windowed_layers / self.layers
        return share * windowed + (1 - share) * seq_length / 2
