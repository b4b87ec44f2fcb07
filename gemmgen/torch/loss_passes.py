"""These functions launch the products of the cross-entropy loss and of its gradients, without autograd.

The gradient of the logits exists for one chunk of tokens at a time, in the inputs' type. The entry of each
token's target is 0 there. That term is the largest, so it is added to the gradients apart, in fp32.

`begin` and `finish` take three products, but need one upstream gradient for all tokens, no smoothing, and
fp32's range of exponents. `losses` and `gradients` serve every case with four, since each forms the logits.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gemmgen.manifest.signature import OFFSETS
from gemmgen.torch.launch import launch_into
from gemmgen.torch.loss_tokens import add_targets, find_targets, scale_rows
from gemmgen.torch.product import padded

# A chunk has a quarter of the tokens, within these bounds. Each chunk rewrites the weight's fp32 gradient.
LEAST_ROWS, MOST_ROWS = 4096, 8192
_ROW_STEP = 256

_LOG2_E = math.log2(math.e)
# Up to here, a sum of exponentials and its inverse leave room in fp32 for the factors that they will meet.
_MOST_TOTAL = 1e21
# In fp16 the largest gradient of a logit is scaled to this, so that small probabilities do not vanish.
_FP16_PEAK = 2.0**14

# `begin` stores exponentials relative to `shift`. Times `factor`, they are the gradient of the logits. The
# usual shift, a row's greatest logit, is unknown until the product ends. So the target's logit, `own`, is
# tried first, and the rows that then leave the range are computed again.
_TOTAL = "(sum(e) + exp(own[m] - shift[m]))"
_EXPONENTIALS = (
    f"let e: where(n == index[m], 0, exp2((y - shift[m]) * {_LOG2_E})); out: e{{slope}}; "
    f"factor[m]: where(counted[m], 1 / {_TOTAL}, 0); "
    f"at_target[m]: where(counted[m], -sum(e) / {_TOTAL}{{own_slope}}, 0); "
    f"loss[m]: where(counted[m], log({_TOTAL}) + (shift[m] - own[m]), 0)"
)
_OUT_OF_RANGE = f"end[m]: where(sum(e) < {_MOST_TOTAL}, 0, m + 1)"
_GREATEST = "greatest[m]: max(max(y), own[m])"
_OTHERS = "others[m]: logsumexp(where(n == index[m], nothing, y))"
_GRADIENT = (
    f"out: where(n == index[m], 0, exp2((y - log_total[m]) * {_LOG2_E}) - even) * upstream[m]{{slope}}"
)

# These are of x, the weight and the bias. An unwanted one is empty.
Gradients = tuple[Tensor, Tensor, Tensor]


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def chunk_rows(tokens: int) -> int:
    """Return the number of tokens in a chunk."""
    quarter = (tokens + 4 * _ROW_STEP - 1) // (4 * _ROW_STEP) * _ROW_STEP
    return min(tokens, max(LEAST_ROWS, min(quarter, MOST_ROWS)))


def _chunks(tokens: int, rows: int) -> Iterator[slice]:
    """Yield the chunks backwards, so that the last one fills its buffers."""
    for start in reversed(range(0, tokens, rows)):
        yield slice(start, min(start + rows, tokens))


class _Classifier:
    """This knows each token's target and its logit, and launches products whose epilogues see the logits."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        ignore_index: int,
        softcap: float | None,
    ) -> None:
        self.x, self.weight, self.softcap = x if x.stride(1) == 1 else x.contiguous(), weight, softcap
        self.bias = None if bias is None else bias.contiguous()
        found = find_targets(self.x, weight, self.bias, target.contiguous(), ignore_index)
        self.index, self.flags, self.target_rows, self.own = found
        if softcap is not None:
            self.own = torch.where(self.counted, softcap * torch.tanh(self.own / softcap), math.inf)

    @property
    def counted(self) -> Tensor:
        return self.flags.view(torch.bool)

    def launch(self, lines: str, chunk: slice, offsets: Tensor | None = None, **operands: Any) -> None:
        """In `lines`, `y` is the logit. Its derivative is `{slope}`, and the target's is `{own_slope}`."""
        y, slopes = "acc" if self.bias is None else "(acc + bias[n])", {"slope": "", "own_slope": ""}
        start = f"let y: {y}"
        if self.softcap is not None:
            start = f"let t: tanh({y} * inverse_cap); let y: cap * t"
            slopes = {"slope": " * (1 - t * t)", "own_slope": " * (1 - own[m] / cap * (own[m] / cap))"}
            operands |= {"cap": self.softcap, "inverse_cap": 1 / self.softcap}
        operands |= {"bias": self.bias, OFFSETS: offsets}
        b = self.weight.t() if offsets is None else self.weight.t()[None]
        launch_into(f"{start}; {lines.format(**slopes)}", self.x[chunk], b, **operands)

    def exponentiate(self, chunk: slice, **outputs: Tensor) -> None:
        """Write the outputs of `_EXPONENTIALS`, with a shift that keeps every row in range."""
        own, index = self.own[chunk], self.index[chunk]
        ends, greatest = torch.empty_like(index), torch.empty_like(own)
        operands = {"own": own, "counted": self.flags[chunk], **outputs}
        self.launch(f"{_EXPONENTIALS}; {_OUT_OF_RANGE}", chunk, index=index, shift=own, end=ends, **operands)
        # These two are grouped products, whose one group ends after the last row that left the range. The
        # group is nearly always empty, and the host never has to ask.
        end = ends.amax(0, keepdim=True)
        self.launch(_GREATEST, chunk, end, own=own, greatest=greatest)
        self.launch(_EXPONENTIALS, chunk, end, index=index, shift=greatest, **operands)

    def input_gradient(
        self, chunk: slice, terms: Tensor, factor: Tensor, at_target: Tensor, out: Tensor
    ) -> None:
        epilogue = "acc * factor[m] + at_target[m] * target_rows[m, n]"
        operands = {"factor": factor, "at_target": at_target, "target_rows": self.target_rows[chunk]}
        launch_into(epilogue, terms, self.weight, out, **operands)


def new_sums(x: Tensor, classes: int, wanted: list[bool]) -> tuple[Tensor, Tensor]:
    """Return room for the weight's and the bias's gradients in fp32. A bias is a weight whose input is 1."""
    return _floats(x, classes if wanted[1] else 0, x.shape[1]), _floats(x, classes if wanted[2] else 0, 1)


def new_terms(x: Tensor, classes: int, rows: int) -> Tensor:
    return x.new_empty((rows, padded(classes, x.element_size())))


def _add_chunk(sums: Tensor, chunk: slice, tokens: int, terms: Tensor, inputs: Tensor) -> None:
    """Add a chunk's share to a parameter's gradient. The last chunk's is left to `_round`."""
    is_first, is_last = chunk.stop == tokens, chunk.start == 0
    if is_first and is_last:
        sums.zero_()
    elif not is_last:
        launch_into("acc + beta * sums[m, n]", terms.t(), inputs, sums, sums=sums, beta=float(not is_first))


def _add_targets(logits: _Classifier, at_target: Tensor, of_weight: Tensor, of_bias: Tensor) -> None:
    if len(of_weight):
        add_targets(of_weight, logits.index, logits.x, at_target)
    if len(of_bias):
        add_targets(of_bias, logits.index, logits.x.new_ones(len(at_target), 1), at_target)


def _round(sums: Tensor, terms: Tensor, inputs: Tensor, scale: Tensor) -> Tensor:
    """Add the last chunk's share to a parameter's gradient, scale the total, and round it once."""
    out = inputs.new_empty(sums.shape)
    if len(out):
        launch_into(
            "(acc + sums[m, n]) * scale[0]", terms[:, : len(out)].t(), inputs, out, sums=sums, scale=scale
        )
    return out


def begin(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    rows: int,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """Return the sum of the losses, and then the arguments of `finish`."""
    logits = _Classifier(x, weight, bias, target, ignore_index, softcap)
    (tokens, width), classes = x.shape, len(weight)
    loss, at_target, factors = (_floats(x, tokens) for _ in range(3))
    of_x, (of_weight, of_bias) = _floats(x, tokens * wanted[0], width), new_sums(x, classes, wanted)
    buffer = new_terms(x, classes, rows)
    scaled_x, scaled_ones = x.new_empty(rows, width), x.new_empty(rows, 1)
    for chunk in _chunks(tokens, rows):
        count, factor = chunk.stop - chunk.start, factors[chunk]
        terms = buffer[:count, :classes]
        logits.exponentiate(chunk, out=terms, factor=factor, at_target=at_target[chunk], loss=loss[chunk])
        if wanted[0]:
            logits.input_gradient(chunk, terms, factor, at_target[chunk], of_x[chunk])
        if wanted[1]:
            inputs = scale_rows(logits.x[chunk], factor, scaled_x[:count])
            _add_chunk(of_weight, chunk, tokens, terms, inputs)
        if wanted[2]:
            _add_chunk(of_bias, chunk, tokens, terms, scaled_ones[:count].copy_(factor[:, None]))
    _add_targets(logits, at_target, of_weight, of_bias)
    kept = buffer if wanted[1] or wanted[2] else new_terms(x, classes, 0)
    return loss.sum(), of_x, of_weight, of_bias, kept, scaled_x, scaled_ones


def finish(
    upstream: Tensor,
    of_x: Tensor,
    of_weight: Tensor,
    of_bias: Tensor,
    terms: Tensor,
    scaled_x: Tensor,
    scaled_ones: Tensor,
) -> Gradients:
    """The last chunk's product has waited for the upstream gradient, so that scaling by it costs no pass."""
    return (
        scale_rows(of_x, upstream, scaled_x.new_empty(of_x.shape)),
        _round(of_weight, terms, scaled_x, upstream),
        _round(of_bias, terms, scaled_ones, upstream),
    )


def losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and the log-sum-exp of its logits but the target's. No logit is stored."""
    logits = _Classifier(x, weight, bias, target, ignore_index, softcap)
    others, sums = _floats(x, len(x)), _floats(x, len(x)) if smoothing else None
    lines = f"{_OTHERS}; sums[m]: sum(y)" if smoothing else _OTHERS
    # Each tile leaves a partial result for each of its rows, so chunks bound the workspace.
    for chunk in _chunks(len(x), MOST_ROWS):
        outputs = {"others": others[chunk], "sums": None if sums is None else sums[chunk]}
        logits.launch(lines, chunk, None, index=logits.index[chunk], nothing=-math.inf, **outputs)
    loss = torch.nn.functional.softplus(others - logits.own)
    if sums is not None:
        loss = (1 - smoothing) * loss + smoothing * (torch.logaddexp(others, logits.own) - sums / len(weight))
    return torch.where(logits.counted, loss, 0.0), others


def gradients(
    upstream: Tensor,
    others: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    smoothing: float,
    wanted: list[bool],
) -> Gradients:
    """Form the logits again. `upstream` has a value for each token, and `others` is from `losses`."""
    logits = _Classifier(x, weight, bias, target, ignore_index, softcap)
    tokens, classes, own, even = len(x), len(weight), logits.own, smoothing / len(weight)
    rows = chunk_rows(tokens)
    upstream, unit = torch.where(logits.counted, upstream, 0.0), upstream.new_ones(())
    if x.dtype is torch.float16:
        unit = (upstream.abs().amax() / _FP16_PEAK).clamp(min=torch.finfo(torch.float32).tiny)
    at_target = (smoothing - even - torch.sigmoid(others - own)) * upstream
    if softcap is not None:
        at_target = torch.where(logits.counted, at_target * (1 - (own / softcap).square()), 0.0)
    log_total, upstream, units = torch.logaddexp(others, own), upstream / unit, unit.repeat(rows)
    of_x, (of_weight, of_bias) = x.new_empty(tokens * wanted[0], x.shape[1]), new_sums(x, classes, wanted)
    buffer, ones = new_terms(x, classes, rows), x.new_ones(rows, 1)
    for chunk in _chunks(tokens, rows):
        count = chunk.stop - chunk.start
        terms = buffer[:count, :classes]
        operands = {"index": logits.index, "log_total": log_total, "upstream": upstream}
        operands = {name: each[chunk] for name, each in operands.items()}
        logits.launch(_GRADIENT, chunk, out=terms, even=even, **operands)
        if wanted[0]:
            logits.input_gradient(chunk, terms, units[:count], at_target[chunk], of_x[chunk])
        if wanted[1]:
            _add_chunk(of_weight, chunk, tokens, terms, x[chunk])
        if wanted[2]:
            _add_chunk(of_bias, chunk, tokens, terms, ones[:count])
    _add_targets(logits, at_target / unit, of_weight, of_bias)
    return of_x, _round(of_weight, buffer, x[:rows], unit), _round(of_bias, buffer, ones, unit)
