"""The requests that a server sees, and what counts as the right answer to each."""

from dataclasses import dataclass, replace

import numpy as np

from random_models.plans import CHECK
from random_models.server import Refused


@dataclass(frozen=True)
class Request:
    about: str
    feeds: dict
    keys: tuple
    """The outputs that it asks for."""
    may_fail: bool = False
    """It breaks a declared shape, so an error is as good as the original's answer."""
    is_ordinary: bool = False

    @property
    def is_large(self):
        floats = (x for x in self.feeds.values() if x.dtype.kind == "f")
        return not self.is_ordinary and any(np.abs(x).max(initial=0) > 10 for x in floats)


def draw_feeds(plan, rng, **sizes):
    """Values for every input. `sizes` take the place of the plan's, and any that is still open is drawn."""
    sizes = {axis: int(rng.integers(2, 6)) if size is None else size for axis, size in (plan.sizes | sizes).items()}
    kinds = {name: plan.kinds[name] for name in plan.inputs}
    return {
        name: np.asarray(kind.draw(rng, plan.shape(name, **sizes)), object if kind.dtype == "string" else kind.dtype)
        for name, kind in kinds.items()
    }


def draw_requests(plan, original):
    rng, keys = np.random.default_rng(plan.seed), tuple(original.outputs)
    usual = draw_feeds(plan, rng)
    requests = [
        Request("an ordinary request", usual, keys, is_ordinary=True),
        Request("a second ordinary request", draw_feeds(plan, rng), keys, is_ordinary=True),
    ]
    axes = {"batch"} | {axis for name in plan.inputs for axis in plan.kinds[name].axes if isinstance(axis, str)}
    for axis in sorted(axes):
        declared = plan.sizes[axis]
        sizes = {0, 1, 9} if declared is None else {0, 1, declared - 1, declared + 2, declared * 2} - {declared}
        for size in sorted(sizes if axis in ("batch", "length") else sizes - {0}):
            feeds = draw_feeds(plan, rng, **{axis: size})
            is_ordinary = declared is None and size > 0
            requests.append(Request(f"a {axis} of {size}", feeds, keys, declared is not None, is_ordinary))

    for about, scale in ("zeros", 0), ("small numbers", 1e-3), ("large numbers", 20):
        feeds = {name: x * x.dtype.type(scale) if x.dtype.kind == "f" else x for name, x in usual.items()}
        requests.append(Request(about, feeds, keys))
    flat = {name: x[:, 0] for name, x in usual.items() if x.shape[1:] == (1,)}
    if flat:
        requests.append(Request("features sent as [batch]", usual | flat, keys, may_fail=True))
    for name in rng.permutation(plan.inputs)[:3].tolist():
        x = usual[name]
        broken = {"without its batch": x[0, ...], "with an extra axis": x[:, None], "with one example": x[:1]}
        broken |= {"as [batch]": flat[name]} if name in flat else {}
        for about, value in broken.items():
            if value.shape != x.shape:
                requests.append(Request(f"{name} {about}", usual | {name: value}, keys, may_fail=True))

    spoiled = []
    for name in plan.inputs:
        for bad in plan.kinds[name].bad:
            value = usual[name].copy()
            value.flat[rng.integers(value.size)] = bad
            spoiled.append(Request(f"{bad} in {name}", usual | {name: value}, keys))
    requests += spoiled
    for key in rng.permutation(keys)[:2].tolist() if len(keys) > 1 else []:
        needed = original.needs(key)
        for request in requests[0], *spoiled:
            feeds = {name: request.feeds[name] for name in needed}
            requests.append(Request(f"{key} alone, for {request.about}", feeds, (key,)))
    return requests


def answer(run, request):
    """The outputs, or the error."""
    try:
        return run(request.feeds, request.keys)
    except Refused as error:
        return error


def is_binding(wanted):
    """An op that merely cannot compute its result may be removed, so only a check has to go on raising."""
    return not isinstance(wanted, Refused) or CHECK in str(wanted)


def nudged(request, rng, step):
    """The request with its numbers moved by about one rounding."""
    feeds = {
        name: (x + step * (np.abs(x) + 0.1) * rng.normal(size=x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in request.feeds.items()
    }
    return replace(request, feeds=feeds)


def distance(wanted, got):
    """The largest difference, as a share of the largest value. It is infinite if they cannot be compared."""
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return np.inf
    if wanted.dtype.kind != "f":
        return 0.0 if np.array_equal(wanted, got) else np.inf
    is_finite = np.isfinite(wanted)
    wanted, got = wanted[is_finite].astype("float64"), got[is_finite].astype("float64")
    error = np.abs(wanted - got).max(initial=0) / max(np.abs(wanted).max(initial=0), 0.05)
    return np.inf if np.isnan(error) else float(error)


def contrast(wanted, got):
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return f"{got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    errors = np.abs(wanted.astype("float64") - got) if wanted.dtype.kind == "f" else wanted != got
    worst = np.argmax(errors)
    return f"{got.flat[worst]}, not {wanted.flat[worst]}, at {list(map(int, np.unravel_index(worst, got.shape)))}"
