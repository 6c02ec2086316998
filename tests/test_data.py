"""Instances and pictures as users have them, and what comes back from solving."""

import struct
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import torch
from PIL import Image
from toys import fixed_solver, ridge, row, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o.algorithms import LBFGS, GradientDescent
from markov_l2o.problems.imaging import GAUSSIAN
from markov_l2o.problems.pictures import read_picture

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


FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(size=(20, 60)), [f"row {i}" for i in range(20)], [f"b{j}" for j in range(60)]
)
LAM = pd.Series(np.linspace(1e-4, 1e-3, 20), FRAME.index)


def test_labels_are_aligned(tmp_path):
    problem = ridge(theta={"b": FRAME, "lam": LAM[::-1]})
    solver = fixed_solver(problem, LBFGS())
    expected, backwards = solver.solve({"b": FRAME.to_numpy(), "lam": LAM.to_numpy()}).x, FRAME.iloc[:, ::-1]
    rows = [{"b": (backwards if i % 2 else FRAME).iloc[i], "lam": LAM.iloc[i]} for i in range(20)]
    for theta in ({"b": FRAME, "lam": LAM[::-1]}, {"b": backwards, "lam": LAM}, rows):
        assert torch.equal(solver.solve(theta).x, expected)
        assert torch.equal(ml.sample(problem.replace(theta=theta), solver).x, expected)
    assert torch.equal(solver.solve(rows[1]).x, expected[1])
    solver.save(tmp_path / "solver")
    with pytest.raises(ValueError, match="labels"):
        ml.load(tmp_path / "solver", ridge(theta={"b": backwards, "lam": LAM}))


MASKED = np.ma.masked_greater(FRAME.to_numpy(), 2.5)
MISREADINGS = {
    "labels": [{"b": FRAME, "lam": LAM.reset_index(drop=True)}, {"b": FRAME, "lam": LAM.rename({"row 1": "row 0"})}],
    "duplicate": [
        {"b": FRAME.rename(columns={"b1": "b0"}), "lam": LAM},
        pd.concat([LAM, LAM, FRAME.apply(list, axis=1)], axis=1, keys=["lam", "lam", "b"]),
    ],
    "masked": [
        {"b": MASKED, "lam": LAM.to_numpy()},
        {"b": list(MASKED), "lam": LAM.to_numpy()},
        [{"b": values, "lam": 1e-3} for values in MASKED],
        [{"b": list(values), "lam": 1e-3} for values in MASKED],
    ],
    "complex": [{"b": FRAME.to_numpy() + 0j, "lam": LAM.to_numpy()}],
}


@pytest.mark.parametrize(("message", "theta"), [(key, theta) for key, cases in MISREADINGS.items() for theta in cases])
def test_what_could_be_misread_is_refused(message, theta, ridge_solver):
    for use in (ridge_solver.solve, lambda theta: ridge(theta=theta)):
        with pytest.raises(ValueError, match=message):
            use(theta)


def test_one_instance_with_a_masked_value_is_refused(ridge_solver):
    with pytest.raises(ValueError, match="masked"):
        ridge_solver.solve({"b": np.ma.masked_less(np.arange(60.0), 1), "lam": 1e-3})


def test_a_batch_as_long_as_a_shared_entry_is_ambiguous(ridge_solver):
    with pytest.raises(ValueError, match=r"ambiguous.*\(60, 60\)"):
        ridge_solver.solve({"b": np.ones(60), "lam": np.full(60, 1e-3)})
    assert ridge_solver.solve({"b": np.ones((60, 60)), "lam": np.full(60, 1e-3)}).solved.all()


@pytest.mark.parametrize(
    "start", [torch.ones(1) * 1j, np.ones(1) + 1j, [1j], {"z": torch.ones(1) * 1j}, np.ma.masked_all(1)]
)
def test_a_complex_or_masked_start_is_refused(start):
    with pytest.raises(ValueError, match=r"complex|masked"):
        scalar(start=start)


def test_columns_that_are_never_read_are_ignored():
    frame = pd.DataFrame(
        {"c": np.linspace(0.2, 1, 20), "day": pd.date_range("2020-01-01", periods=20), "id": range(20)}
    )
    frame["name"], frame["gap"] = "text", np.nan
    solver = fixed_solver(scalar(frame), GradientDescent(1.0))
    for theta in (frame, frame[["c"]], frame.assign(id=np.nan)):
        assert torch.equal(solver.solve(theta).steps.double(), scalar_steps(torch.tensor(frame["c"].to_numpy())))
    with pytest.raises(ValueError, match=r"'gap'.*NaN"):
        scalar().replace(theta=frame, loss=lambda x, theta: theta.get("gap", 1.0) * x.square().sum())


GREY = np.random.default_rng(0).integers(0, 256, (20, 30), dtype=np.uint8)
CLEAN = Image.fromarray(GREY)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def tiff(levels, bits, signed=False, white_is_zero=False):
    """A writer of a plain TIFF file, in depths that Pillow reads but does not write."""
    data = levels.tobytes()
    if bits == 12:
        data = np.packbits(np.unpackbits(levels.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]).tobytes()
    tags = {
        256: 30,
        257: 20,
        258: bits,
        259: 1,
        262: int(not white_is_zero),
        273: 8,
        278: 20,
        279: len(data),
        339: 1 + signed,
    }
    directory = struct.pack("<H", len(tags)) + b"".join(
        struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()
    )
    return lambda path: path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory + bytes(4))


def scaled(top, dtype, levels=GREY):
    return (levels / 255 * top).round().astype(dtype)


PICTURES = {
    "12 bits.tiff": tiff(scaled(4095, "<u2"), 12),
    "32 bits.tiff": tiff(scaled(2**32 - 1, "<u4"), 32),
    "signed.tiff": tiff(scaled(2**31 - 1, "<i4"), 32, signed=True),
    "signed 16.tiff": tiff(scaled(2**15 - 1, "<i2"), 16, signed=True),
    "white is zero.tiff": tiff(255 - GREY, 8, white_is_zero=True),
    "white is zero 16.tiff": tiff(scaled(65535, "<u2", 255 - GREY), 16, white_is_zero=True),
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
    np.testing.assert_allclose(
        read_picture(tmp_path / name), GREY / 255, atol=2e-4 if "12" in name or "signed" in name else 1e-7
    )


def test_a_folder_with_stray_files_gives_the_problems_of_its_picture(tmp_path):
    CLEAN.save(tmp_path / "PHOTO.PNG")
    for stray in ("Thumbs.db", "._PHOTO.PNG", "notes.txt"):
        (tmp_path / stray).write_text("not a picture")
    first, second = (ml.problems.sparse_coding(path).examples for path in (tmp_path, tmp_path / "PHOTO.PNG"))
    torch.testing.assert_close(first, second)


def test_skipped_pictures_and_pages_are_reported(tmp_path):
    CLEAN.save(tmp_path / "stack.tiff", save_all=True, append_images=[CLEAN])
    (tmp_path / "phone.heic").write_bytes(b"")
    with pytest.warns(UserWarning) as told:
        ml.problems.sparse_coding(tmp_path)
    assert "phone.heic" in str(told[0].message) and "stack.tiff has 2 pages" in str(told[1].message)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff", "a.gif", "a.bmp"])
def test_a_damaged_picture_is_named(name, tmp_path):
    CLEAN.save(tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for length in (10, 40, len(whole) - 200):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            ml.problems.sparse_coding(tmp_path)


def test_the_stated_limit_on_pixels_is_the_only_one(tmp_path, monkeypatch):
    CLEAN.save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert ml.problems.sparse_coding(tmp_path).examples and Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr("markov_l2o.problems.pictures.MAX_PIXELS", 599)
    with pytest.raises(ValueError, match="more than 599 pixels"):
        ml.problems.sparse_coding(tmp_path)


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
