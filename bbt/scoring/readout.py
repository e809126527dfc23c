"""Fits a readout to labelled replies. It needs no further query, not even to be checked."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.prompts.listing import Replies
from bbt.prompts.readout import Readout, heights
from bbt.prompts.verbalizer import Calibration, Verbalizer, log_softmax
from bbt.scoring.calibration import fit_blend
from bbt.scoring.words import find_words

_MOST_TOKENS = 768
# Of the ridge, where a row's features have length one. Choosing it by a few dozen rows loses two
# points, so a weaker one is only offered to the blend, and only when rows are many.
_PENALTY, _WEAK_PENALTY = 0.5, 0.06
_MANY_ROWS = 256
# In a list no longer than this, chance has more say in which tokens appear.
_SHORT_LIST, _SHORT_LIST_PENALTY = 100, 1.5
# Low, because the label words may be all that a few rows need, or may mean nothing.
_EVENNESS = 3.0
_WORD = re.compile(r"[A-Z]?[a-z]+|[^\W_a-z]+")


def fit_readout(
    verbalizer: Verbalizer, replies: Replies, targets: Ints, groups: Ints
) -> tuple[Verbalizer, Floats]:
    """The fitted verbalizer, and each row's log-probabilities from a fit without its group.

    The label words' own scores and ridge regressions on the whole reply are each linear in the
    reply. They are blended by how well they predict rows left out, into one set of weights.
    """
    blank, labels = verbalizer.readout, len(verbalizer.labels)
    assert blank
    tokens = _likeliest(replies, _MOST_TOKENS)
    names = _name_weights(verbalizer.words, replies) if blank.words is None else {}
    places = {token: i for i, token in enumerate(dict.fromkeys([*tokens, *names]))}
    words = replies.scores - replies.scores.mean(axis=1, keepdims=True)
    features = np.hstack([words, heights(replies, places)])
    mean = features.mean(axis=0)
    features -= mean
    prior = np.eye(features.shape[1], labels) * (blank.words is not None)
    for token, weights in names.items():
        prior[labels + places[token]] = weights
    penalties = [_PENALTY if blank.top > _SHORT_LIST else _SHORT_LIST_PENALTY]
    penalties += [_WEAK_PENALTY] * (len(targets) > _MANY_ROWS)
    parts = [(prior, features @ prior), *_ridges(features, labels, targets, groups, penalties)]
    shares, bias = fit_blend([left_out for _, left_out in parts], targets, _EVENNESS)
    matrix = _rounded(np.tensordot(shares, [weights for weights, _ in parts], axes=1))
    readout = Readout(
        top=blank.top,
        words=None if blank.words is None else matrix[:labels].tolist(),
        cues=find_words(features[:, labels:], list(places), targets, labels) if places else (),
        tokens=dict(zip(places, matrix[labels:].tolist(), strict=True)),
    )
    calibration = Calibration(scale=1.0, bias=(bias - mean @ matrix).tolist())
    logits = np.tensordot(shares, [left_out for _, left_out in parts], axes=1) + bias
    return verbalizer.but(readout=readout, calibration=calibration), log_softmax(logits)


def _likeliest(replies: Replies, count: int) -> list[str]:
    """By their mean root probability, which needs no labels and so spoils no left-out row."""
    places = replies.numbering()
    columns = replies.places(places).ravel()
    mass = np.bincount(columns, np.exp(replies.logprobs.ravel() / 2.0), len(places))
    names = list(places)
    return [names[i] for i in np.argsort(-mass.round(6), kind="stable") if names[i]][:count]


def _ridges(
    features: Floats, labels: int, targets: Ints, groups: Ints, penalties: Sequence[float]
) -> list[tuple[Floats, Floats]]:
    """For each penalty, the weights and the left-out predictions. The features are centred."""
    scaled = features.copy()
    if listed := scaled.shape[1] > labels:
        # A flatter list lifts all of its tokens, whatever the row's label.
        scaled[:, labels:] -= scaled[:, labels:].mean(axis=1, keepdims=True)
    deviations = scaled.std(axis=0)
    scales = 1 / np.sqrt(deviations + deviations.mean() / 2 + 1e-9)
    scales /= np.sqrt(((deviations * scales) ** 2).sum()) + 1e-9
    scaled *= scales
    wanted = np.eye(labels)[targets]
    wanted -= wanted.mean(axis=0)
    # The eigenvectors of the smaller Gram matrix serve every penalty.
    if len(scaled) <= scaled.shape[1]:
        values, vectors = np.linalg.eigh(scaled @ scaled.T)
        along = vectors * np.sqrt(values.clip(0))
    else:
        values, vectors = np.linalg.eigh(scaled.T @ scaled)
        along = scaled @ vectors
    fits = []
    for penalty in penalties:
        damped = along / (values.clip(0) + penalty)
        residuals = wanted - damped @ (along.T @ wanted)
        weights = scales[:, None] * (scaled.T @ residuals) / penalty
        if listed:
            weights[labels:] -= weights[labels:].mean(axis=0)
        fits.append((weights, _left_out(wanted, residuals, damped, along, groups)))
    return fits


def _left_out(
    wanted: Floats, residuals: Floats, damped: Floats, along: Floats, groups: Ints
) -> Floats:
    """What a fit without each row's group predicts for it, less that fit's class shares.

    The hat matrix is `damped @ along.T`, and 1 / rows for the centring. Without that part, a row's
    own label would reach its prediction.
    """
    rows, predicted = len(wanted), np.zeros_like(wanted)
    _, owners, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(owners, kind="stable")
    for size in np.unique(sizes[sizes < rows]):
        own = order[sizes[owners[order]] == size].reshape(-1, size)
        hat = damped[own] @ along[own].swapaxes(1, 2) + 1 / rows
        errors = np.linalg.solve(np.eye(size) - hat, residuals[own])
        predicted[own] = (
            wanted[own] - errors + wanted[own].sum(axis=1, keepdims=True) / (rows - size)
        )
    return predicted


def _name_weights(words: Sequence[Sequence[str]], replies: Replies) -> dict[str, Floats]:
    """A token that is a part of some labels' words speaks for those, and more so for few."""
    parts = [{part.casefold() for word in own for part in _WORD.findall(word)} for own in words]
    counts = Counter(part for own in parts for part in own)
    norms = np.sqrt([max(1, len(own)) for own in parts])
    folded = ((token, token.strip().casefold()) for token in replies.numbering())
    return {
        token: np.array([part in own for own in parts])
        * np.log1p(len(parts) / counts[part])
        / norms
        for token, part in folded
        if part in counts
    }


def _rounded(matrix: Floats) -> Floats:
    """A row's constant says nothing, and digits beyond these would only fill the file."""
    return np.asarray(matrix - matrix.mean(axis=1, keepdims=True)).round(7)
