import numpy as np
import pytest
from sklearn import metrics

from bbt.prompts.verbalizer import Verbalizer, log_softmax
from bbt.scoring.calibration import fit_calibration
from bbt.scoring.losses import cross_entropy, hinge
from bbt.scoring.metrics import METRICS
from bbt.scoring.verdict import compare


@pytest.mark.parametrize("seed", range(10))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    logprobs, targets = log_softmax(rng.normal(size=(12, 4))), rng.integers(0, 3, 12)
    guesses = logprobs.argmax(axis=1)
    assert {name: m.score(logprobs, targets) for name, m in METRICS.items()} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(targets, guesses),
            "macro_f1": metrics.f1_score(targets, guesses, average="macro"),
            "mcc": metrics.matthews_corrcoef(targets, guesses),
            "log_loss": metrics.log_loss(targets, np.exp(logprobs), labels=range(4)),
        }
    )


def test_losses():
    logits, targets = np.array([[[3.0, 0.0, 2.0], [0.0, 0.0, 0.0]]]), np.array([0, 1])
    assert hinge(logits, targets) == pytest.approx([(1 + 4) / 2])
    first = np.log(np.exp([3, 0, 2]).sum()) - 3
    assert cross_entropy(logits, targets) == pytest.approx([(first + np.log(3)) / 2])


def test_a_labels_words_add_up():
    verbalizer = Verbalizer(labels=("yes", "no"), words=(("yes", "sure"), ("no",)))
    assert np.exp(verbalizer.scores(np.log([0.5, 0.1, 0.3]))) == pytest.approx([0.6, 0.3])


def test_calibration_removes_a_bias_and_stays_finite_on_separable_rows():
    targets = np.arange(32) % 2
    scores = np.eye(2)[targets] + [5, 0]
    logprobs = log_softmax(fit_calibration(scores, targets).apply(scores))
    assert (logprobs.argmax(axis=1) == targets).all()
    assert np.exp(logprobs).max() < 0.999


def test_calibration_neither_learns_from_unread_rows_nor_labels_them():
    targets = (np.arange(100) < 5).astype(int)
    scores = 12.0 * np.eye(2)[targets]
    fitted = fit_calibration(scores, targets)
    assert fit_calibration(np.r_[scores, np.zeros((9, 2))], np.r_[targets, [1] * 9]) == fitted
    verbalizer = Verbalizer(labels=(0, 1), words=(("a",), ("b",)), calibration=fitted)
    assert np.exp(verbalizer.read(np.zeros((1, 2)))[0]) == pytest.approx([0.5, 0.5])


def answers(right):
    return np.log(np.where(np.array(right)[:, None], [0.9, 0.1], [0.1, 0.9]))


def duel(wins, losses, rows=50, **options):
    rest = [True] * (rows - wins - losses)
    old = answers([False] * wins + [True] * losses + rest)
    new = answers([True] * wins + [False] * losses + rest)
    return compare(METRICS["accuracy"], old, new, np.zeros(rows, int), **options)


@pytest.mark.parametrize(
    ("wins", "losses", "verdict"),
    [
        (0, 0, "unclear"),
        (4, 0, "unclear"),
        (5, 0, "unclear"),
        (6, 0, "better"),
        (0, 6, "worse"),
        (14, 6, "unclear"),
        (15, 5, "better"),
    ],
)
def test_the_verdict_is_the_exact_sign_tests(wins, losses, verdict):
    difference = duel(wins, losses)
    assert difference.verdict == verdict
    assert difference.low < difference.estimate == (wins - losses) / 50 < difference.high


def test_a_second_look_pays_with_a_wider_interval():
    assert duel(6, 0, look=2).verdict == "unclear"
    assert duel(30, 10, look=4).low < duel(30, 10).low


@pytest.mark.parametrize(("win", "loss", "rows"), [(0.2, 0.05, 200), (0.1, 0.1, 40), (0.3, 0, 60)])
def test_the_interval_covers_the_true_gain(win, loss, rows):
    draws = np.random.default_rng(0).multinomial(rows, [win, loss, 1 - win - loss], 500)
    found = [duel(wins, losses, rows) for wins, losses, _ in draws]
    assert np.mean([d.low <= win - loss <= d.high for d in found]) >= 0.93


@pytest.mark.parametrize("name", METRICS)
def test_noise_is_rarely_a_win_and_a_real_gain_is_positive(name):
    rng = np.random.default_rng(0)

    def verdict(rows, lead):
        targets = rng.integers(0, 2, rows)
        old, new = (
            log_softmax(rng.normal(size=(rows, 2)) + s * np.eye(2)[targets]) for s in (1, 1 + lead)
        )
        return compare(METRICS[name], old, new, targets).verdict

    # Of 200 tests at 2.5%, more than 11 pass once in 200 times.
    assert sum(verdict(20, 0) == "better" for _ in range(200)) <= 11
    assert verdict(200, 2) == "better"


def test_copies_of_a_row_are_one_piece_of_evidence():
    assert duel(20, 0).verdict == "better"
    assert duel(20, 0, groups=np.r_[np.arange(20) // 5, 4:34]).verdict == "unclear"
    assert duel(20, 0, groups=np.arange(50) // 2).verdict == "better"
