"""Stand-ins for a model's matrix products. The model's own code calls them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUActivation
from transformers.pytorch_utils import Conv1D

from bbt_backends.hf.load import Model


@dataclass
class Focus:
    """What the rest of a forward call is needed for. None means everything."""

    positions: Tensor | None = None
    tokens: Tensor | None = None


class Dense(nn.Module):
    """A linear layer with a dtype of its own, which can skip positions that nobody reads.

    Everything around it stays in float32, so rounding does not pile up in the residual stream.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, focus: Focus) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.dtype = torch.float32
        self.gelu = False
        self.flops = 0  # done so far, to set against the hardware's peak
        self._outputs = len(weight)
        self._focus = focus
        self._prepacked = False

    def settle(self, *, onednn: bool) -> None:
        """Convert the weights to `dtype` for good. Until now each call converted a copy."""
        self.weight = self.weight.to(self.dtype).contiguous()
        self.bias = None if self.bias is None else self.bias.to(self.dtype)
        if onednn:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)
            self._prepacked = True

    def forward(self, inputs: Tensor) -> Tensor:
        positions = self._focus.positions
        if positions is None:
            return self._product(inputs)
        wanted = self._product(inputs[:, positions])
        outputs = wanted.new_zeros(*inputs.shape[:2], wanted.shape[-1])
        return outputs.index_copy_(1, positions, wanted)

    def _product(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        self.flops += 2 * inputs.numel() * self._outputs
        outputs: Tensor
        if self._prepacked:
            activation, variant = ("gelu", "none") if self.gelu else ("none", "")
            outputs = torch.ops.mkldnn._linear_pointwise(
                inputs.contiguous(), self.weight, self.bias, activation, [], variant
            )
            return outputs
        bias = None if self.bias is None else self.bias.to(self.dtype)
        outputs = functional.linear(inputs, self.weight.to(self.dtype), bias)
        # In place, since this is the widest tensor of a layer.
        return torch.ops.aten.gelu_(outputs) if self.gelu else outputs


def swap_products(model: Model, focus: Focus) -> list[Dense]:
    """Replace the linear layers inside the model's blocks, and put all else in float32."""
    swapped = []
    for name, parent in list(model.named_modules()):
        if not any(part.isdigit() for part in name.split(".")):
            continue
        for child_name, child in list(parent.named_children()):
            # T5's feed-forward output overflows 16-bit floats, and transformers marks it so.
            if isinstance(child, nn.Linear | Conv1D) and child_name not in (
                model._keep_in_fp32_modules or ()
            ):
                weight = child.weight.data.T if isinstance(child, Conv1D) else child.weight.data
                dense = Dense(weight, None if child.bias is None else child.bias.data, focus)
                setattr(parent, child_name, dense)
                swapped.append(dense)
        if isinstance(getattr(parent, "intermediate_act_fn", None), GELUActivation):
            parent.dense.gelu, parent.intermediate_act_fn = True, nn.Identity()
    model.float()
    return swapped


class Head(nn.Module):
    """The output layer, for the tokens in focus alone."""

    def __init__(self, full: nn.Linear, focus: Focus) -> None:
        super().__init__()
        self.weight, self.bias, self._focus = full.weight, full.bias, focus

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = slice(None) if self._focus.tokens is None else self._focus.tokens
        bias = None if self.bias is None else self.bias[tokens]
        return functional.linear(hidden, self.weight[tokens], bias)
