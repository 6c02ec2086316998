"""From an array of signals to parameter maps with error bars: diffusion MRI of a made-up slice."""

import matplotlib.pyplot as plt
import numpy as np

import markov_l2o as ml

b = np.array([0, 10, 20, 30, 50, 75, 100, 150, 200, 300, 400, 500, 600, 700, 800, 1000.0])


def signal(b, p):
    return p["S"] * (p["f"] * (-b * p["D*"]).exp() + (1 - p["f"]) * (-b * p["D"]).exp())


# A round object with a lesion. Outside it there is no signal, and one measurement in fifty is lost.
rng, (u, v) = np.random.default_rng(0), np.mgrid[-1:1:128j, -1:1:128j][..., None]
lesion = np.exp(-((u - 0.3) ** 2 + (v + 0.2) ** 2) / 0.05)
S, f, D, fast = 1000 + 150 * u, 0.15 + 0.15 * lesion, 0.0016 - 0.0008 * lesion, 0.04 + 0.01 * v
y = S * (f * np.exp(-b * fast) + (1 - f) * np.exp(-b * D)) + rng.normal(0, 5, (128, 128, 16))
y[(u**2 + v**2 > 0.9) | (rng.random(y.shape) < 0.02)] = np.nan

start = {"S": 1000, "f": 0.2, "D": 0.001, "D*": 0.04}
bounds = {"S": 0, "f": 0, "D": 0, "D*": 0.005}, {"f": 1, "D": 0.005, "D*": 0.5}
fit = ml.problems.curve_fit(signal, b, y, start, bounds, name="diffusion slice")
solver = ml.learn(fit)
maps = solver.solve({"y": y})
print(solver.certificate, maps, sep="\n\n")

figure = plt.figure(figsize=(11, 9), layout="constrained")
top, bottom = figure.subfigures(2, 1, height_ratios=[4, 3])
for name, (above, below) in zip(start, top.subplots(2, 4).T, strict=True):
    for ax, values, title in ((above, maps.x, name), (below, maps.standard_errors, f"standard error of {name}")):
        shown = np.where(maps.solved, values[name], np.nan)
        low, high = np.nanpercentile(shown, [1, 99])
        top.colorbar(ax.imshow(shown, vmin=low, vmax=high), shrink=0.8, extend="both")
        ax.set(title=title, xticks=[], yticks=[])
ml.plot.fits(fit, {"y": y}, maps, [(83, 51), (64, 100), (20, 64)], figure=bottom)
figure.savefig("parameter_maps.png", dpi=90)

inside = maps.solved.numpy()
misses = (maps.x["D"].numpy() - D[..., 0]) / maps.standard_errors["D"].numpy()
assert inside.sum() == np.isfinite(y).any(-1).sum() and 0.9 < np.mean(np.abs(misses[inside]) < 2) < 0.96
