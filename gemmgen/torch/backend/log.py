"""The logger `gemmgen` says at INFO what each product fused, and why any product was left to PyTorch."""

import logging
import operator

from torch.fx import Node

from gemmgen.torch.backend.costs import FusionChoice
from gemmgen.torch.backend.graphs import unshaped
from gemmgen.torch.backend.inductor import is_generated, is_view, layer_of, value_of

_logger = logging.getLogger("gemmgen")


def is_read() -> bool:
    return _logger.isEnabledFor(logging.INFO)


def _op(node: Node) -> str:
    node = node.args[0] if node.target is operator.getitem else node
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _title(node: Node) -> str:
    shape = "x".join(map(str, value_of(node).shape))
    return " ".join(filter(None, (node.name, f"({shape})", (layer := layer_of(node)) and f"of {layer}")))


def left(node: Node, reason: str) -> None:
    if is_read():
        _logger.info("PyTorch runs %s: %s", _title(node), reason)


def taken(choice: FusionChoice) -> None:
    if not is_read():
        return
    fusion, growth = choice.fusion, choice.fusion.growth
    lines = [f"gemmgen runs {' and '.join(_title(each.node) for each in growth.products)}"]
    if fusion.fused:
        lines[0] += f", fused with {', '.join(dict.fromkeys(map(_op, fusion.fused)))}"
    lines.append(f"epilogue {fusion.form.epilogue}")
    kernel, spared = choice.kernel_seconds * 1e6, choice.spared_seconds * 1e6
    lines.append(f"predicted to take {kernel:.1f} us, and to spare Inductor {spared:.1f} us")
    if rest := [node for node in growth.members if node not in fusion.nodes and unshaped(node) is node]:
        reason = choice.refusal or "fusing would not pay"
        lines.append(f"Inductor keeps {', '.join(dict.fromkeys(map(_op, rest)))}: {reason}")
    for node, reason in growth.obstacles.items():
        is_next = any(argument in fusion.nodes for argument in node.all_input_nodes)
        if is_next and is_generated(node) and not is_view(node):
            lines.append(f"Inductor keeps {_op(node)}: {reason}")
    _logger.info("\n  ".join(["%s"] * len(lines)), *lines)
