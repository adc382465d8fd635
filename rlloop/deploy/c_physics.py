"""The user's equations as a C function, from a trace of their forward pass on one row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from rlloop.models.nominal import Physics
from rlloop.support.errors import UserError, first_cause

_SIGNATURE = "static void physics(const float *obs, const float *action, float *next) {{\n{}}}\n"
_REARRANGING = {"alias", "cat", "clone", "detach", "expand", "index", "index_select", "permute", "select", "slice"}
_REARRANGING |= {"select_scatter", "slice_scatter", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose"}
_REARRANGING |= {"unbind", "unsqueeze", "view", "_unsafe_view", "copy", "flip", "repeat", "roll"}
_ELEMENTWISE = {name: f"{name}f({{0}})" for name in ("sqrt", "exp", "log", "log10", "log1p", "expm1", "floor", "ceil")}
_ELEMENTWISE |= {name: f"{name}f({{0}})" for name in ("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "erf")}
_ELEMENTWISE |= {name: f"{{0}} {sign} {{1}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"))}
_ELEMENTWISE |= {name: f"{{0}} {sign} {{1}}" for name, sign in (("gt", ">"), ("ge", ">="), ("lt", "<"), ("le", "<="))}
_ELEMENTWISE |= {"rsub": "{1} - {0}", "neg": "-{0}", "reciprocal": "1 / {0}", "rsqrt": "1 / sqrtf({0})"}
_ELEMENTWISE |= {"abs": "fabsf({0})", "pow": "powf({0}, {1})", "atan2": "atan2f({0}, {1})", "relu": "fmaxf({0}, 0)"}
_ELEMENTWISE |= dict.fromkeys(("maximum", "clamp_min"), "fmaxf({0}, {1})")
_ELEMENTWISE |= dict.fromkeys(("minimum", "clamp_max"), "fminf({0}, {1})")
_ELEMENTWISE |= {
    "clamp": "fminf(fmaxf({0}, {1}), {2})",
    "where": "{0} != 0 ? {1} : {2}",
    "sign": "({0} > 0) - ({0} < 0)",
}
_ELEMENTWISE |= {"sigmoid": "1 / (1 + expf(-{0}))", "softplus": "{0} > 20 ? {0} : log1pf(expf({0}))"}


@dataclass
class _Traced:
    """A tensor that depends on the inputs: the number of each element's C variable."""

    numbers: Tensor


def physics_source(physics: Physics | None) -> str:
    if physics is None:
        return _SIGNATURE.format("    (void)obs, (void)action, (void)next;\n")
    sizes = {"obs": physics.observed, "action": physics.actions.width}
    function = torch.func.functionalize(lambda *rows: physics.next_outputs(physics.module, *rows))
    try:
        writer = _Writer(make_fx(function)(*(torch.ones(1, size) for size in sizes.values())))
    except RuntimeError as error:
        raise UserError(f"model.physics could not be traced ({first_cause(error)}): it must not branch") from error
    inputs = (writer.declared([f"{name}[{i}]" for i in range(size)], (1, size)) for name, size in sizes.items())
    results = zip(physics.outputs, writer.traced(writer.run(*inputs)).numbers.flatten().tolist(), strict=True)
    lines = [f"const float v{i} = {text}; (void)v{i};" for i, text in enumerate(writer.variables)]
    return _SIGNATURE.format("".join(f"    {line}\n" for line in lines + [f"next[{o}] = v{v};" for o, v in results]))


def literal(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    text = str(np.float32(number))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")


class _Writer(Interpreter):
    """Whatever depends on the parameters alone is worked out here, and becomes a constant."""

    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self.variables: list[str] = []
        self.extra_traceback = False

    def declared(self, texts: list[str], shape: Any) -> _Traced:
        self.variables += texts
        return _Traced(torch.arange(len(self.variables) - len(texts), len(self.variables)).view(shape))

    def traced(self, x: Any) -> _Traced:
        if isinstance(x, _Traced):
            return x
        values = torch.as_tensor(x).float()
        return self.declared([literal(value) for value in values.flatten().tolist()], values.shape)

    def elementwise(self, template: str, *arguments: Any) -> _Traced:
        numbers = torch.broadcast_tensors(*(self.traced(x).numbers for x in arguments))
        rows = torch.stack([x.flatten() for x in numbers], 1).tolist()
        return self.declared([template.format(*(f"v{i}" for i in row)) for row in rows], numbers[0].shape)

    def summed(self, x: Any, axes: Any = None, keep: bool = False) -> _Traced:
        numbers = self.traced(x).numbers
        axes = list(axes or range(numbers.ndim))
        shape = numbers.sum(axes, keep).shape
        rows = numbers.movedim(axes, list(range(-len(axes), 0))).reshape(shape.numel(), -1).tolist()
        return self.declared([" + ".join(f"v{i}" for i in row) for row in rows], shape)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        def plain(x: Any) -> Any:
            real = isinstance(x, _Traced) or (isinstance(x, Tensor) and x.is_floating_point())
            return self.traced(x).numbers if real else x

        found: list[bool] = []
        map_aggregate(args, lambda x: found.append(isinstance(x, _Traced)))
        name = target.__name__.partition(".")[0].removesuffix("_copy")
        if name == "getitem" or not any(found):
            return target(*args, **kwargs)
        if name in _REARRANGING:
            return map_aggregate(target(*map_aggregate(args, plain), **kwargs), _Traced)  # type: ignore[arg-type]
        if name.endswith("_like") or name.startswith("new_"):
            return target(args[0].numbers.float(), *args[1:], **kwargs)
        if name == "_to" and kwargs.get("dtype", torch.float32).is_floating_point:
            return args[0]
        if name in ("mm", "addmm", "mv") and not kwargs:
            left, right = (self.traced(x).numbers for x in args[-2:])
            left = left if name == "mv" else left[..., None]
            product = self.summed(self.elementwise(_ELEMENTWISE["mul"], _Traced(left), _Traced(right)), [1])
            return self.elementwise(_ELEMENTWISE["add"], args[0], product) if name == "addmm" else product
        if name == "sum" and not kwargs:
            return self.summed(*args)
        if name == "clamp":
            args = [end if own is None else own for own, end in zip([*args, None], (0, -np.inf, np.inf), strict=False)]
        if name not in _ELEMENTWISE or kwargs or f"{{{len(args) - 1}}}" not in _ELEMENTWISE[name]:
            raise UserError(f"format=c cannot hold the operation {name} of model.physics: use format=onnx")
        return self.elementwise(_ELEMENTWISE[name], *args)
