"""Exports the model of a seed, optimizes it in every way, and holds each result to the contract.

The right answer is the original's, with TensorFlow's own optimization off. Nothing here uses optihost's verification.
Converting, resizing and cutting may refuse a model with a clear error. A crash or a rollback is always a finding.
"""

import contextlib
import dataclasses
import functools
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import optihost
from random_models import applications, features, formulas, layers, loops, sparse_features  # noqa: F401 (for their motifs)
from random_models.exporters import CannotBuild, export
from random_models.kinds import EXACT
from random_models.plans import make_plan
from random_models.server import Refused, Server
from random_models.traffic import answer, contrast, distance, draw_requests, is_binding, nudged

TOLERANCE = 2e-4
HALF_TOLERANCE = 3e-2


class Finding(Exception):
    """Its arguments are the kind of fault and the details."""


class Declined(Exception):
    """optihost refused the model, as it may."""


@dataclasses.dataclass
class Verdict:
    plan: str = ""
    findings: list = dataclasses.field(default_factory=list)
    """A trial's name, the kind of fault and the details."""
    counts: Counter = dataclasses.field(default_factory=Counter)
    rules: Counter = dataclasses.field(default_factory=Counter)


class Case:
    """An exported model, with the original's answers to some requests."""

    def __init__(self, plan, folder, stack, announce, options):
        self.plan, self._folder, self._stack, self._announce, self._options = plan, folder, stack, announce, options
        self.rules, self.compared, self._paths = Counter(), 0, 0
        self.tolerance = HALF_TOLERANCE if plan.has("half") else TOLERANCE
        with self.unoptimized():
            self.exported = export(plan, self.new_path())
            self.original = self.serve(self.exported.folder)
            asked = [(each, answer(self.original.run, each)) for each in draw_requests(plan, self.original)]
        if isinstance(asked[0][1], Refused):
            raise CannotBuild(f"the original: {asked[0][1]}")
        self.answers = [(request, wanted) for request, wanted in asked if is_binding(wanted)]
        if plan.has("half"):  # large numbers overflow, or leave too few digits to compare
            self.answers = [(r, wanted) for r, wanted in self.answers if isinstance(wanted, Refused) or not r.is_large]
        self.ordinary = [(r, wanted) for r, wanted in self.answers if r.is_ordinary and isinstance(wanted, dict)]

    @contextlib.contextmanager
    def unoptimized(self):
        """If TensorFlow aborts the process in this block, optihost is not to blame."""
        self._announce(blameless=True)
        try:
            yield
        finally:
            self._announce(blameless=False)

    def new_path(self, suffix=""):
        self._paths += 1
        return self._folder / f"model{self._paths}{suffix}"

    def serve(self, folder, grappler=False):
        try:
            return self._stack.enter_context(Server(folder, grappler))
        except Refused as error:
            raise Finding("it does not load", str(error)) from None

    def variant(self, **changes):
        """The same model, exported with other sizes or in training mode."""
        with self.unoptimized():
            return export(dataclasses.replace(self.plan, **changes), self.new_path())

    def optimize(self, source=None, *, suffix="", may_refuse=False, **options):
        """The path of the result, its report, and what the user was warned of."""
        path = self.new_path(suffix)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", optihost.OptihostWarning)
            try:
                result = optihost.optimize(source or self.exported.folder, **self._options, **options)
                result.save(path)
            except optihost.OptimizerError as error:
                raise Finding(f"{error.optimizer} crashed", str(error)) from None
            except optihost.OptihostError as error:
                if may_refuse:
                    raise Declined(str(error)) from None
                raise Finding("it was refused", str(error)) from None
            except Exception as error:
                raise Finding(f"optihost raised {type(error).__name__}", traceback.format_exc(-3)) from None
        warned = [*result.report.warnings, *(str(w.message) for w in caught if w.category is optihost.OptihostWarning)]
        for line in warned:
            if "rolled back" in line:
                raise Finding("an optimizer was rolled back", line)
        for record in result.report.passes:
            self.rules.update(record.rewrites)
        return path, result.report, warned

    def compare(self, run, answers=None, *, tolerance=None, reference=None):
        """Raise a Finding unless `run` gives these answers. `reference` is what gave them, if not the original."""
        exact = {key for name, key in self.exported.outputs.items() if self.plan.kinds[name] == EXACT}
        for request, wanted in self.answers if answers is None else answers:
            got = answer(run, request)
            self.compared += 1
            if isinstance(got, Refused):
                if not (isinstance(wanted, Refused) or request.may_fail):
                    alone = " for an output alone" * (" alone" in request.about)
                    raise Finding(f"a new error{alone}", f"{request.about}: {got}")
                continue
            shape = " for a broken shape" * request.may_fail
            if isinstance(wanted, Refused):
                raise Finding(f"a check no longer raises{shape}", f"{request.about}: {wanted}")
            for key in request.keys:
                error, allowed = distance(wanted[key], got[key]), 0 if key in exact else tolerance or self.tolerance
                if error <= allowed:
                    continue
                is_alike = (wanted[key].dtype, wanted[key].shape) == (got[key].dtype, got[key].shape)
                if is_alike and allowed and self._is_touchy(reference, request, key, wanted[key], error, allowed):
                    continue
                detail = f"{request.about}: {key} is {contrast(wanted[key], got[key])}"
                raise Finding(f"another {'value' if is_alike else 'shape or type'}{shape}", detail)

    def _is_touchy(self, reference, request, key, wanted, error, tolerance):
        """Whether rounding moves the original's own answer about as far, as it does next to a threshold."""
        rng = np.random.default_rng(0)
        with self.unoptimized():
            for _ in range(12):
                moved = answer(reference or self.original.run, nudged(request, rng, min(tolerance / 30, 4e-3)))
                if isinstance(moved, dict) and distance(wanted, moved[key]) >= error / 3:
                    return True
        return False


def judge(seed, trials, *, forced=False, announce=lambda **state: None, motifs=None, **options):
    """Run those of the trials whose turn it is, or all if `forced`. `options` are added to each call of optihost."""
    verdict = Verdict()
    with tempfile.TemporaryDirectory(prefix="random-model-") as folder, contextlib.ExitStack() as stack:
        for attempt in range(20):
            plan = make_plan(seed, attempt, motifs)
            try:
                case = Case(plan, Path(tempfile.mkdtemp(dir=folder)), stack, announce, options)
                break
            except CannotBuild as error:
                failure = error
                print(f"attempt {attempt} was not built: {error}", file=sys.stderr)
                verdict.counts["not built", str(error).partition(":")[0]] += 1
        else:
            raise failure
        verdict.plan = str(plan)
        verdict.counts.update([("exporter", plan.exporter), *(("motif", step.name) for step in plan.steps)])
        for name, (trial, is_due) in trials.items():
            rng = random.Random(f"{seed}/{name}")
            if is_due(seed, rng) or forced:
                announce(trial=name)
                verdict.counts[_outcome(functools.partial(trial, case, rng), name, verdict), name] += 1
        verdict.rules = case.rules
        verdict.counts["answers", "compared"] = case.compared
    return verdict


def _outcome(trial, name, verdict):
    try:
        return "passed" if trial() is not NotImplemented else "did not apply"
    except Declined:
        return "refused"
    except Finding as finding:
        verdict.findings.append((name, *finding.args))
        return "failed"
