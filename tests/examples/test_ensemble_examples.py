import learning_rate_sweep
import unseen_digits
from matplotlib.image import imread


def test_the_best_learning_rate_lies_between_two_that_fail(tmp_path):
    accuracies = learning_rate_sweep.main(steps=40, path=tmp_path / "plot.png")
    assert accuracies.max() > 0.9 and accuracies[0] < 0.4 and accuracies[-1] < 0.4
    assert imread(tmp_path / "plot.png").std() > 0


def test_disagreement_picks_out_unseen_digits(tmp_path):
    accuracy, score = unseen_digits.main(count=6, steps=60, path=tmp_path / "plot.png")
    assert accuracy > 0.95 and score > 0.85
    assert imread(tmp_path / "plot.png").std() > 0
