"""Every setting that decides what a decoder computes, and the parameters that follow from those settings."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from lrshim.errors import CheckpointError, Problem
from lrshim.formats.tensors import Shape

#: The codes with which `--ignore` accepts that two frameworks train a model differently.
ROUTER_LOSS, DROPOUT_CHANGED, DOCUMENT_MASKING = "router-loss", "dropout-changed", "document-masking"
FLAG_IGNORED, FLAVOR_DIFFERS = "flag-ignored", "flavor-differs"


class RopeScaling(NamedTuple):
    """Llama 3's scaling of the rotary frequencies. The defaults are the values of the published models."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class ModelConfig(NamedTuple):
    layers: int
    hidden_size: int
    heads: int
    key_value_heads: int
    head_size: int
    #: The width of the MLP, or of one expert.
    ffn_size: int
    #: The rows of the embedding. Rows of padding count, because they take part in the softmax.
    vocabulary: int
    max_positions: int
    activation: Literal["swiglu", "gelu", "gelu_tanh"]
    norm: Literal["RMSNorm", "LayerNorm"]
    norm_epsilon: float
    is_tied: bool
    #: None for learned position embeddings.
    rope_base: float | None = None
    rope_scaling: RopeScaling | None = None
    has_qkv_bias: bool = False
    has_projection_bias: bool = False
    has_mlp_bias: bool = False
    has_qk_norm: bool = False
    #: How many tokens a token attends to, with itself. None for all earlier tokens.
    sliding_window: int | None = None
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    embedding_dropout: float = 0.0
    #: 0 for a dense model.
    experts: int = 0
    top_k: int = 0
    #: True if the weights of a token's chosen experts add up to 1.
    normalizes_top_k: bool = False
    #: The coefficient of a load-balancing loss over all layers together, and that of such a loss for each layer.
    pooled_router_loss: float = 0.0
    per_layer_router_loss: float = 0.0

    def shapes(self) -> dict[str, Shape]:
        """Return each parameter's shape by its canonical name. A matrix has a row for each output."""
        shapes = {"embedding.weight": (self.vocabulary, self.hidden_size), **self._norm("final_norm", self.hidden_size)}
        if self.rope_base is None:
            shapes["positions.weight"] = (self.max_positions, self.hidden_size)
        if not self.is_tied:
            shapes["head.weight"] = (self.vocabulary, self.hidden_size)
        layer = {**self._attention(), **self._mlp()}
        return shapes | {f"{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}

    def _attention(self) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_size, self.key_value_heads * self.head_size
        shapes = self._norm("attention_norm", self.hidden_size)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            shapes |= _linear(name, rows, self.hidden_size, self.has_qkv_bias)
        if self.has_qk_norm:
            shapes |= self._norm("q_norm", self.head_size) | self._norm("k_norm", self.head_size)
        return shapes | _linear("projection", self.hidden_size, queries, self.has_projection_bias)

    def _mlp(self) -> dict[str, Shape]:
        shapes = self._norm("mlp_norm", self.hidden_size)
        if self.experts:
            return shapes | {
                "router.weight": (self.experts, self.hidden_size),
                "experts_gate_up.weight": (self.experts, 2 * self.ffn_size, self.hidden_size),
                "experts_down.weight": (self.experts, self.hidden_size, self.ffn_size),
            }
        for name in ("gate", "up") if self.activation == "swiglu" else ("up",):
            shapes |= _linear(name, self.ffn_size, self.hidden_size, self.has_mlp_bias)
        return shapes | _linear("down", self.hidden_size, self.ffn_size, self.has_mlp_bias)

    def _norm(self, name: str, size: int) -> dict[str, Shape]:
        kinds = ("weight", "bias") if self.norm == "LayerNorm" else ("weight",)
        return {f"{name}.{kind}": (size,) for kind in kinds}

    def with_router_loss(self, is_pooled: bool) -> tuple[ModelConfig, tuple[Problem, ...]]:
        """Return the model with the closest load-balancing loss of one form, and what that changes."""
        own = self.per_layer_router_loss if is_pooled else self.pooled_router_loss
        if not own:
            return self, ()
        # At perfect balance, the pooled loss is top_k and each layer's own loss is 1.
        closest = own * self.layers / self.top_k if is_pooled else own * self.top_k / self.layers
        forms = ["adds up a loss for each layer", "computes one loss over all layers' tokens"]
        cause = (
            f"The routers' auxiliary losses differ: the source {forms[not is_pooled]}, and the target "
            f"{forms[is_pooled]}. The closest coefficient to the source's {own:g} is {closest:g}."
        )
        changed = self._replace(
            pooled_router_loss=closest if is_pooled else 0.0, per_layer_router_loss=0.0 if is_pooled else closest
        )
        return changed, (difference(ROUTER_LOSS, cause),)


def difference(code: str, cause: str) -> Problem:
    """Return a way in which the target cannot train as the source does, which the user may accept."""
    return Problem(code, cause, f"To accept that, give --ignore {code}.")


def require_accepted(differences: Sequence[Problem], accepted: Collection[str], label: object) -> tuple[str, ...]:
    """Raise unless `accepted` has each difference's code. Return the differences as notes."""
    if refused := [problem for problem in differences if problem.code not in accepted]:
        fixes = dict.fromkeys(problem.fix for problem in refused)
        raise CheckpointError(" ".join(problem.cause for problem in refused), " ".join(fixes), path=label)
    return tuple(problem.cause for problem in differences)


def _linear(name: str, rows: int, columns: int, has_bias: bool) -> dict[str, Shape]:
    return {f"{name}.weight": (rows, columns), **({f"{name}.bias": (rows,)} if has_bias else {})}
