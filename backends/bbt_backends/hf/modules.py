"""Stand-ins for a model's matrix products. The model's own code calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUActivation, NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from bbt_backends.hf.kinds import Model

# The gap between float16's smallest numbers. A checkpoint made in 16 bits fits to within it.
_HALF_STEP = 2.0**-24


@dataclass(frozen=True)
class _Activation:
    in_place: Callable[[Tensor], Tensor]
    onednn: tuple[str, str]  # the name and variant of the same function there


def _gelu_in_place(values: Tensor) -> Tensor:
    # torch hands contiguous tensors to oneDNN, which is no faster here and keeps a kernel for
    # each shape. A transposed view gets torch's own loop.
    torch.ops.aten.gelu_(values.transpose(-1, -2))
    return values


_ACTIVATIONS: dict[type, _Activation] = {
    GELUActivation: _Activation(_gelu_in_place, ("gelu", "none")),
    NewGELUActivation: _Activation(
        partial(torch.ops.aten.gelu_, approximate="tanh"), ("gelu", "tanh")
    ),
    SiLUActivation: _Activation(torch.ops.aten.silu_, ("swish", "")),
}
# The names of a product and of the activation that follows it, in the tuned architectures.
_ACTIVATED = (
    ("dense", "intermediate_act_fn"),
    ("lin1", "activation"),
    ("c_fc", "act"),
    ("gate_proj", "act_fn"),
    ("wi_0", "act"),
    ("fc1", "activation_fn"),
)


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
        self.activation: _Activation | None = None
        self.flops = 0  # done so far, to set against the hardware's peak
        self._outputs = len(weight)
        self._focus = focus
        self._prepacked = False
        self._halved: torch.ScriptObject | None = None

    def settle(self, *, onednn: bool, halves: bool = True) -> None:
        """Convert the weights to `dtype` for good. Until now each call converted a copy."""
        self.weight = self.weight.to(self.dtype).contiguous()
        self.bias = None if self.bias is None else self.bias.to(self.dtype)
        if onednn:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)
            self._prepacked = True
        elif halves and (halved := _halve(self.weight, self.bias)) is not None:
            self._halved, self.weight = halved, self.weight.new_empty(0)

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
        if self._prepacked:
            name, variant = self.activation.onednn if self.activation else ("none", "")
            outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
                inputs.contiguous(), self.weight, self.bias, name, [], variant
            )
            return outputs
        if self._halved is not None:
            outputs = torch.ops.quantized.linear_dynamic_fp16(inputs, self._halved)
        else:
            bias = None if self.bias is None else self.bias.to(self.dtype)
            outputs = functional.linear(inputs, self.weight.to(self.dtype), bias)
        return self.activation.in_place(outputs) if self.activation else outputs


def _halve(weight: Tensor, bias: Tensor | None) -> torch.ScriptObject | None:
    """Packs weights for FBGEMM, which stores them in 16 bits and multiplies in float32.

    A step of writing then reads half as much, and its kernels for a few rows are far better than
    MKL's. None unless the weights fit, and this is an x86 processor.
    """
    usable = weight.device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")
    if not usable or weight.dtype != torch.float32:
        return None
    if (weight.half() - weight).abs_().max() > _HALF_STEP:
        return None
    packed: torch.ScriptObject = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return packed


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
        _fuse_activation(parent)
        if bias := getattr(parent, "relative_attention_bias", None):
            bias.register_forward_hook(partial(_match_dtype, parent.q))
    model.float()
    return swapped


def _match_dtype(query: Dense, _: nn.Module, __: object, bias: Tensor) -> Tensor:
    """CUDA's attention kernels need T5's position bias in the queries' dtype."""
    return bias if bias.device.type == "cpu" else bias.to(query.dtype)


def _fuse_activation(parent: nn.Module) -> None:
    """Fold an activation into the product before it, whose output is a layer's widest tensor."""
    for product, follower in _ACTIVATED:
        dense, module = getattr(parent, product, None), getattr(parent, follower, None)
        if isinstance(dense, Dense) and type(module) in _ACTIVATIONS:
            dense.activation = _ACTIVATIONS[type(module)]
            setattr(parent, follower, nn.Identity())


class Head(nn.Module):
    """The output layer, for the tokens in focus alone."""

    def __init__(self, full: nn.Linear, focus: Focus) -> None:
        super().__init__()
        self.weight, self.bias, self._focus = full.weight, full.bias, focus

    @cached_property
    def _halved(self) -> torch.ScriptObject | None:
        return _halve(self.weight, self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self._focus.tokens is None and self._halved is not None:
            logits: Tensor = torch.ops.quantized.linear_dynamic_fp16(hidden, self._halved)
            return logits
        tokens = slice(None) if self._focus.tokens is None else self._focus.tokens
        bias = None if self.bias is None else self.bias[tokens]
        return functional.linear(hidden, self.weight[tokens], bias)
