"""Instances and pictures as users have them, and what comes back from solving."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import torch
from PIL import Image
from toys import ridge, row, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o.algorithms import LBFGS, GradientDescent
from markov_l2o.problems.images import read_image
from markov_l2o.problems.imaging import GAUSSIAN

VALUES = [1, 2, 4]


@pytest.mark.parametrize(
    "theta",
    [
        {"c": VALUES},
        {"c": np.array(VALUES, dtype=np.uint8)},
        {"c": np.array(VALUES[::-1], dtype=">f4")[::-1]},
        {"c": torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True)},
        {"c": [torch.tensor(value) for value in VALUES]},
        {"c": pd.Series(VALUES, index=[9, 4, 7], dtype="Int64")},
        pd.DataFrame({"c": VALUES}),
        [{"c": value} for value in VALUES],
    ],
)
def test_any_container_of_any_numbers_gives_the_same_runs(theta):
    runs = ml.sample(scalar(theta), GradientDescent(0.3))
    assert torch.equal(runs.stopping_time, scalar_steps(torch.tensor(VALUES).double(), 0.3))


def test_a_module_is_trained_on_integer_features_and_labels():
    module, rng = torch.nn.Linear(3, 2), np.random.default_rng(0)

    def loss(weights, theta):
        logits = torch.func.functional_call(module, weights, theta["features"])
        return torch.nn.functional.cross_entropy(logits, theta["labels"]) + sum(
            w.square().sum() for w in weights.values()
        )

    data = {
        "features": rng.integers(0, 5, (4, 20, 3), dtype=np.int16),
        "labels": rng.integers(0, 2, (4, 20), dtype=np.int32),
    }
    runs = ml.sample(ml.Problem(data, loss, start=module, stop=ml.stop.gradient_below(1e-8), t_max=99), LBFGS())
    gradient = torch.func.grad(loss)(row(runs.x, 1), row(runs.theta, 1))
    assert runs.x["weight"].shape == (4, 2, 3) and gradient["weight"].norm() < 1e-8


def test_solve_takes_one_instance_or_a_batch(ridge_solver):
    b, zero = torch.randn(5, 60, generator=torch.Generator().manual_seed(0)).double(), torch.zeros(30).double()
    batch, single = (
        ridge_solver.solve({"b": b.numpy(), "lam": 5e-4}),
        ridge_solver.solve({"b": b[3].tolist(), "lam": 5e-4}),
    )
    theta = {"b": b[3], "lam": 5e-4}
    exact = -torch.linalg.solve(
        torch.func.hessian(ridge().loss)(zero, theta), torch.func.grad(ridge().loss)(zero, theta)
    )
    torch.testing.assert_close([single.x, batch.x[3]], [exact, exact], atol=1e-5, rtol=0)
    assert single.status == "solved" and single.solved and batch.steps.shape == (5,)


def test_solve_names_what_is_wrong_with_an_instance(ridge_solver):
    with pytest.raises(ValueError, match=r"lacks the keys \['lam'\]"):
        ridge_solver.solve({"b": np.ones(60)})
    with pytest.raises(ValueError, match=r"shape \(60, 5\), but must have \(60,\)"):
        ridge_solver.solve({"b": np.ones((60, 5)), "lam": 1})


def test_solve_reports_each_outcome_and_notices_drift():
    solver = ml.learn(scalar(), GradientDescent(1.0), n_prior=0)
    with warnings.catch_warnings(action="error"):
        assert solver.solve({"c": np.linspace(0.1, 1, 500)}).drift is None
    with pytest.warns(UserWarning, match="contradict the certificate"):
        assert solver.solve({"c": np.linspace(0.1, 0.5, 500)}).drift
    with warnings.catch_warnings(action="ignore"):
        assert solver.solve({"c": [0.5, 0.01, 1e9]}).status.tolist() == ["solved", "timed out", "diverged"]


GREY = np.random.default_rng(0).integers(0, 256, (20, 30), dtype=np.uint8)
CLEAN = Image.fromarray(GREY)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


PICTURES = {
    "rgb.png": CLEAN.convert("RGB").save,
    "palette.png": CLEAN.convert("P").save,
    "alpha.png": CLEAN.convert("RGBA").save,
    "grey-alpha.png": CLEAN.convert("LA").save,
    "deep.png": Image.fromarray(GREY.astype(np.uint16) * 257).save,
    "deep.tiff": Image.fromarray(GREY.astype(">u2") * np.uint16(257)).save,
    "cmyk.tiff": CLEAN.convert("CMYK").save,
    "rotated.png": rotated,
    "rotated.tiff": rotated,
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_reads_as_the_clean_one(name, tmp_path):
    PICTURES[name](tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name), GREY / 255, atol=1e-7)


def test_a_folder_with_stray_files_gives_the_problems_of_its_picture(tmp_path):
    CLEAN.save(tmp_path / "PHOTO.PNG")
    for stray in ("Thumbs.db", "._PHOTO.PNG", "notes.txt"):
        (tmp_path / stray).write_text("not a picture")
    first, second = (ml.problems.sparse_coding(path).examples for path in (tmp_path, tmp_path / "PHOTO.PNG"))
    torch.testing.assert_close(first, second)


def test_patches_come_from_every_position_of_every_picture(tmp_path):
    pictures = [GREY[:9, :10], GREY[10:18, :9]]
    for i, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{i}.png")
    patches = (
        np.concatenate([np.lib.stride_tricks.sliding_window_view(p, (8, 8)).reshape(-1, 64) for p in pictures]) / 255
    )
    drawn = ml.sample(ml.problems.sparse_coding(tmp_path).replace(t_max=1), GradientDescent(), 800).theta["b"]
    distance, nearest = torch.cdist(drawn, torch.tensor(patches - patches.mean(1, keepdims=True))).min(1)
    assert distance.max() < 1e-5 and nearest.bincount(minlength=8).min() > 70


def test_the_deblurring_loss_matches_scipys_convolution():
    problem, x = ml.problems.deblurring(size=12), np.random.default_rng(0).random((12, 12))
    theta, padded = problem.examples[0], np.pad(x, (0, 1), "reflect")
    fit = scipy.ndimage.convolve(x, np.array(GAUSSIAN) / 273, mode="mirror") - theta["b"].numpy()
    variation = np.sqrt((padded[1:, :-1] - x) ** 2 + (padded[:-1, 1:] - x) ** 2 + 1e-4).sum()
    assert float(problem.loss(torch.tensor(x), theta)) == pytest.approx(
        (fit**2).sum() / 2 + float(theta["mu"]) * variation
    )
