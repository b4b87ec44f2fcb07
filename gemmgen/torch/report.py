"""The report of `patch` says which layers and what share of the weights gemmgen runs, and names the rest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from gemmgen.torch.moe.models import is_experts
from gemmgen.torch.quantized.modules import QuantizedExperts, QuantizedModule

_MOST_NAMES = 3  # printed for one reason


def _percent(part: int, whole: int) -> str:
    """Return the share as text, which is 0% or 100% only if it is exactly so."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return f"{min(max(part / whole, 0.001), 0.999):.1%}"


@dataclass(frozen=True)
class Report:
    """Layers and parameters go by their names in the model."""

    routed: tuple[str, ...]
    left: dict[str, str]  # PyTorch runs these layers, each for the reason given.
    others: dict[str, str] = field(default_factory=dict)  # No such layer holds these weights.
    sizes: dict[str, int] = field(default_factory=dict)  # These count each name's elements of weights.
    # For each model whose loss was to be fused, this says why it is not, or is empty if it is.
    losses: dict[str, str] = field(default_factory=dict)
    experts: tuple[str, ...] = ()  # These of the layers, routed or left, are modules of experts.
    quantized: tuple[str, ...] = ()  # These of the routed layers have quantized weights.
    unquantized: dict[str, str] = field(default_factory=dict)  # These were to, but do not, for these reasons.

    @property
    def share(self) -> float:
        """Return the fraction of the model's weights that routed layers hold."""
        return self._size(self.routed) / max(sum(self.sizes.values()), 1)

    def _size(self, names: tuple[str, ...]) -> int:
        return sum(self.sizes.get(name, 0) for name in names)

    def _count(self, of_experts: bool) -> str:
        routed, left = (
            sum((name in self.experts) == of_experts for name in x) for x in (self.routed, self.left)
        )
        return f"{routed} of {routed + left}"

    def __str__(self) -> str:
        total, reasons = sum(self.sizes.values()), self.left | self.others
        experts = f" and {self._count(True)} layers of experts" if self.experts else ""
        lines = [
            f"gemmgen runs {self._count(False)} linear layers{experts}, "
            f"which hold {_percent(self._size(self.routed), total)} of the weights"
        ]
        groups = {why: tuple(name for name in reasons if reasons[name] == why) for why in reasons.values()}
        for reason, names in sorted(groups.items(), key=lambda group: -self._size(group[1])):
            shown = ", ".join(name or "the model itself" for name in names[:_MOST_NAMES])
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"  PyTorch runs {shown}{more}: {reason} ({_percent(self._size(names), total)})")
        if self.quantized or self.unquantized:
            share = _percent(self._size(self.quantized), total)
            lines.append(
                f"gemmgen has quantized {len(self.quantized)} layers, which hold {share} of the weights"
            )
            lines += [f"  It has not quantized {name}: {reason}" for name, reason in self.unquantized.items()]
        for name, reason in self.losses.items():
            subject = f"the loss of {name or 'the model'}"
            lines.append(f"PyTorch computes {subject}: {reason}" if reason else f"gemmgen fuses {subject}")
        return "\n".join(lines)


def _weights(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters with two or more dimensions, which leaves out biases and the scales of norms."""
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1:
            yield name, parameter


def _hidden_size(layer: nn.Module) -> int:
    """Return the size of a layer whose weight is no parameter, as that of a quantized layer often is not."""
    rows, columns = getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)
    known = isinstance(rows, int) and isinstance(columns, int)
    return rows * columns if known and not any(_weights(layer)) else 0


def make_report(
    model: nn.Module,
    routed: list[str],
    left: dict[str, str],
    losses: dict[str, str],
    unquantized: dict[str, str],
) -> Report:
    """Count each weight once. One that is tied counts as routed if any routed layer holds it."""
    modules, uncounted = dict(model.named_modules()), {id(each): name for name, each in _weights(model)}
    sizes, others = Counter[str](), {}
    for name in (*routed, *left):
        sizes[name] = _hidden_size(modules[name])
        for _, weight in _weights(modules[name]):
            if uncounted.pop(id(weight), None) is not None:
                sizes[name] += weight.numel()
    quantized = tuple(name for name in routed if isinstance(modules[name], QuantizedModule))
    for name in quantized:
        sizes[name] = modules[name].weight_count()
    for name, weight in _weights(model):
        if id(weight) in uncounted:
            owner = modules[name.rpartition(".")[0]]
            others[name], sizes[name] = f"{type(owner).__name__} is not a linear layer", weight.numel()
    experts = tuple(
        name
        for name in (*routed, *left)
        if is_experts(modules[name]) or isinstance(modules[name], QuantizedExperts)
    )
    return Report(tuple(routed), left, others, dict(sizes), losses, experts, quantized, unquantized)
