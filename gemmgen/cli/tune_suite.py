"""One run of `tune --suite`: its products, its searches and its folder."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from gemmgen.api.selection import with_arch
from gemmgen.cli import tune_steps as steps
from gemmgen.cli.outputs import OutputFile, check_outputs
from gemmgen.cli.problems import Request
from gemmgen.completion.complete import complete
from gemmgen.errors import Error, ScheduleError, UnavailableError, UsageError
from gemmgen.language.document import read_text
from gemmgen.language.schedule import Schedule
from gemmgen.measure.products import SuiteProduct, list_products
from gemmgen.measure.suites import suite_path
from gemmgen.tuning import results
from gemmgen.tuning.budget import Budget, Span
from gemmgen.tuning.hosts import HostLostError
from gemmgen.tuning.rig import Rig
from gemmgen.tuning.search import Outcome, Search


def run(request: Request, folder: Path, seconds: float, save: bool, ray: str | None) -> None:
    # Bad usage is told first, with or without a GPU.
    if request.targets or request.shapes or any(x is not None for x in (request.m, request.n, request.k)):
        raise UsageError(
            "--suite gives the problems, so it takes no schedule and no sizes; --set fixes a field"
        )
    products = list_products(request.read_cases(), request.read_settings())
    for product in products:
        with _blaming(product):
            steps.check_rules(product.schedule)
    files = _check_folder(folder, products, request.suites)

    with steps.open_rig(request, ray) as rig:
        gpu = rig.machine.gpu
        products = [replace(each, schedule=with_arch(each.schedule, gpu)) for each in products]
        for product in products:
            with _blaming(product):
                complete(product.schedule, gpu=gpu)
        job = _SuiteJob(rig, Budget(products, gpu, seconds))
        job.search()

    for product in products:
        job.write(product, files[product.name])
    if save and job.tuned:
        steps.save_for_matmul([results.span_tuning(*each) for each in job.tuned.items()], gpu)
    click.echo(job.summary(products))
    if job.failures:  # the journals stay, so that another try repeats only what failed
        raise click.exceptions.Exit(1)
    for search in job.searches:
        search.journal.remove()


@contextmanager
def _blaming(product: SuiteProduct) -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        size = "x".join(map(str, next(iter(product.counts))))
        raise UsageError(f"{product.name}, the product of {size}: {error}") from None


def _check_folder(
    folder: Path, products: Sequence[SuiteProduct], suites: Sequence[str]
) -> dict[str, OutputFile]:
    """Makes the folder, and returns each product's file. Only files that `tune` wrote may be replaced."""
    names_a_file = folder.exists() or str(folder) == "-" or folder.suffix.lower() in (".yaml", ".yml")
    if names_a_file and not folder.is_dir():
        raise UsageError(f"-o {folder}: with --suite this names a folder, which gets a file for each product")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"-o {folder}: cannot be made ({error.strerror})") from None
    files = {each.name: OutputFile("-o", folder / f"{each.name}.yaml") for each in products}
    inputs = dict.fromkeys(map(suite_path, suites), "an input, a suite")
    for file in files.values():
        check_outputs([file], inputs)
        if file.is_stream or (file.path.exists() and not results.is_own_file(read_text(file.path))):
            raise UsageError(f"{file}: tune did not write this; move it, or name the suite's rows otherwise")
    return files


class _SuiteJob:
    def __init__(self, rig: Rig, budget: Budget) -> None:
        self._rig, self._budget = rig, budget
        self.searches: list[Search] = []
        self.tuned: dict[Span, Outcome] = {}
        self.failures: list[tuple[SuiteProduct, Error]] = []

    def search(self) -> None:
        budget = self._budget
        while turn := budget.take():
            span, seconds = turn
            self.searches.append(search := Search(self._rig, span.schedule, span.product.batch))
            if search.timed and not search.is_finished(seconds):
                click.echo(f"Resuming {span.product.name} after {search.timed} timed kernels")
            try:
                title = f"{self._progress()} {span.product.name}"
                outcome = steps.run_search(search, seconds, self._nearest_winner(span), title)
            except (HostLostError, UnavailableError):
                raise
            except Error as error:
                click.echo(f"error: {span.product.name}: {error}", err=True)
                self.failures.append((span.product, error))
                budget.skip(span, search.spent)
            else:
                self.tuned[budget.settle(span, outcome)] = outcome
                steps.print_result(outcome, f"{self._progress()} {span.product.name} ")

    def _progress(self) -> str:
        return f"{self._budget.spent:.0f}/{self._budget.seconds:g} s"

    def _tuned(self, product: SuiteProduct) -> dict[Span, Outcome]:
        spans = sorted((each for each in self.tuned if each.product is product), key=lambda span: span.tokens)
        return {span: self.tuned[span] for span in spans}

    def _nearest_winner(self, span: Span) -> Schedule | None:
        tuned = self._tuned(span.product)
        nearest = min(tuned, key=lambda each: abs(math.log(each.tokens / span.tokens)), default=None)
        return tuned[nearest].winner if nearest else None

    def write(self, product: SuiteProduct, file: OutputFile) -> None:
        tuned, machine = self._tuned(product), self._rig.machine
        # A refusal, as for lack of memory, says nothing against the untuned kernel. Another error does.
        if any(each is product and not isinstance(error, UsageError) for each, error in self.failures):
            click.echo(f"warning: {file.path} is not written, since its kernels failed", err=True)
        elif not tuned and file.path.exists():
            click.echo(f"Kept {file.path}, which this run did not tune")
        else:
            schedule = results.merge_product(product, tuned, self._budget.untuned(product), machine.gpu)
            named = replace(schedule, name=product.name)
            steps.write_file(file, results.to_file(named, list(tuned.values()), product.schedule, machine))

    def summary(self, products: Sequence[SuiteProduct]) -> str:
        served, rows = sum(len(x.costs) for x in self.tuned), sum(len(x.counts) for x in products)
        share = sum(span.cost for span in self.tuned) / self._budget.total_cost
        return (
            f"The winners serve {served:,} of {rows:,} problems, which take {share:.0%} of the predicted time"
        )
