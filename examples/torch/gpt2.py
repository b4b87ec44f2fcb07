"""Train GPT-2 small in bf16 with and without gemmgen: errors, losses and step times.

Exits with 1 if gemmgen's results are wrong.
"""

import copy
import sys

import comparison
import models
import torch
import transformers

import gemmgen.torch

LEARNING_RATE, WARMUP_STEPS = 1e-4, 10
MOST_LOSS_GAP = 0.02  # of the baseline's loss, at any step


class FusedMLP(torch.nn.Module):
    """Runs GPT-2's MLP on the same parameters, with its GELU in the first product's epilogue."""

    def __init__(self, mlp):
        super().__init__()
        self.c_fc, self.c_proj, self.dropout = mlp.c_fc, mlp.c_proj, mlp.dropout

    def forward(self, x):
        hidden = gemmgen.torch.linear(x, self.c_fc.weight.T, self.c_fc.bias, "gelu_tanh")
        return self.dropout(self.c_proj(hidden))


def predict(head, hidden, targets):
    """Return the loss as transformers computes it, and the logits."""
    logits = head(hidden)
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten()), logits


class Trainer:
    """Trains a copy of the model with an optimizer of its own."""

    def __init__(self, model, autocast, patched=False, fused=False):
        self.model, self.autocast = copy.deepcopy(model).train(), autocast
        if autocast:
            self.model.float()
        if patched:
            self.report = models.patch_all(self.model)
        if fused:
            for block in self.model.transformer.h:
                block.mlp = FusedMLP(block.mlp)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)
        self.warmup = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=WARMUP_STEPS)
        self.body = lambda tokens: self.model.transformer(tokens, use_cache=False).last_hidden_state
        self.loss = lambda hidden, targets: predict(self.model.lm_head, hidden, targets)[0]

    def compile(self, scope, backend):
        keywords = {"backend": backend, "fullgraph": True, "dynamic": False}
        if scope == "model":
            self.body = torch.compile(self.body, **keywords)
        else:  # the blocks share one compilation
            for block in self.model.transformer.h:
                block.compile(**keywords)
        self.loss = torch.compile(self.loss, **keywords)
        return self

    def _casting(self, tokens):
        return torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast)

    def logits_and_gradients(self, batch):
        with self._casting(batch[0]):
            loss, logits = predict(self.model.lm_head, self.body(batch[0]), batch[1])
        return logits.detach(), torch.autograd.grad(loss, list(self.model.parameters()))

    def step(self, batch):
        with self._casting(batch[0]):
            loss = self.loss(self.body(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.warmup.step()
        return loss.detach()


def make_batches(options, vocabulary):
    """Draw tokens and their successors by Zipf's law, which gives the model something to learn."""
    shape = options.steps, options.batch, options.length + 1
    frequencies = 1 / torch.arange(1.0, vocabulary + 1)
    draws = torch.multinomial(frequencies, shape[0] * shape[1] * shape[2], replacement=True)
    return [(x[:, :-1].contiguous(), x[:, 1:].contiguous()) for x in draws.view(shape).to(options.device)]


def check_accuracy(model, baseline, ours, batch):
    print("Relative error against fp32:")
    exact = Trainer(copy.deepcopy(model).float(), autocast=False).logits_and_gradients(batch)

    def errors(trainer):
        logits, gradients = trainer.logits_and_gradients(batch)
        each = [comparison.relative_error([x], [y]) for x, y in zip(gradients, exact[1], strict=True)]
        return {
            "logits": comparison.relative_error([logits], [exact[0]]),
            "all gradients": comparison.relative_error(gradients, exact[1]),
            "the worst gradient": torch.tensor(each).max().item(),
        }

    pytorchs = errors(baseline)
    verdicts = [
        comparison.compare_errors(f"{name}: {what}", error, pytorchs[what])
        for name, trainer in ours.items()
        for what, error in errors(trainer).items()
    ]
    return all(verdicts)


def train(name, trainer, batches, expected=None):
    """Print the losses. Return them, and whether they track those expected."""
    losses = torch.stack([trainer.step(batch) for batch in batches]).cpu()
    shown = sorted({0, *range(9, len(losses), 10), len(losses) - 1})
    gap = 0.0 if expected is None else ((losses - expected).abs() / expected).max().item()
    sound = gap <= MOST_LOSS_GAP
    verdict = "" if expected is None else f"  widest gap {gap:.2%}  {'ok' if sound else 'WRONG'}"
    print(f"  {name:<28}" + "".join(f"{losses[step]:9.4f}" for step in shown) + verdict)
    return losses, sound


def parse_options(arguments):
    parser = models.make_parser(__doc__)
    parser.add_argument("--batch", type=comparison.positive, default=16, help="sequences in a step")
    parser.add_argument("--length", type=comparison.positive, default=1024, help="tokens in a sequence")
    parser.add_argument("--steps", type=comparison.positive, default=50, help="over which losses must agree")
    parser.add_argument("--autocast", action="store_true", help="keep fp32 parameters, and autocast to bf16")
    parser.add_argument(
        "--compile",
        choices=("blocks", "model", "none"),
        default="blocks",
        help="what torch.compile takes at once, besides the head and loss; the whole model takes minutes",
    )
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    # Dropout is turned off, because its masks would differ between the runs.
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = models.load_model(
        options, transformers.AutoModelForCausalLM, transformers.GPT2Config(), **dropouts
    )
    config = model.config
    if options.length > config.n_positions:
        comparison.refuse(f"--length is {options.length}, but the model has {config.n_positions} positions")
    print(f"GPT-2: {config.n_layer} layers of {config.n_embd}, vocabulary {config.vocab_size}, ", end="")
    print(f"{options.batch} x {options.length} tokens, bf16{' by autocast' * options.autocast}")
    batches = make_batches(options, config.vocab_size)

    baseline = Trainer(model, options.autocast)
    ours = {"patched": Trainer(model, options.autocast, patched=True)}
    if config.activation_function == "gelu_new":
        ours["patched, GELU fused"] = Trainer(model, options.autocast, patched=True, fused=True)
    print(ours["patched"].report)
    verdicts = [check_accuracy(model, baseline, ours, batches[0])]

    print(f"Loss at the first step, every tenth and the last, of {options.steps}:")
    expected, _ = train("PyTorch", baseline, batches)
    verdicts += [train(name, trainer, batches, expected)[1] for name, trainer in ours.items()]
    trainers, baselines = {"PyTorch": baseline, **ours}, ["PyTorch"]
    if options.compile != "none":
        baselines.append("torch.compile")
        for name, patched in (("torch.compile", False), ("patched, torch.compile", True)):
            backend = models.backend_for(options, patched)
            trainers[name] = Trainer(model, options.autocast, patched).compile(options.compile, backend)
            sound = train(name, trainers[name], batches, expected)[1]
            verdicts.append(sound or not patched)

    print("A step, with AdamW:")
    steps = {name: lambda trainer=trainer: trainer.step(batches[0]) for name, trainer in trainers.items()}
    comparison.print_times(comparison.race(steps, options), baselines)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
