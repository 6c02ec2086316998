"""Learn a predictive controller, certify its budget of steps, export it, and run the C in a closed loop.

The states along one trajectory are not independent, so they cannot certify anything. The certificate is about states
drawn uniformly from a box. It says how much of that region the budget covers, and not how often a loop stays inside it.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import markov_l2o as ml

# A cart with limited force and speed. Its state is its position and its speed.
A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
Q, R = np.diag([10.0, 1]), np.array([[0.1]])
plant = ml.problems.Plant(
    A, B, Q, R, final=10 * Q, horizon=20,
    input_limits=np.array([1.0]), state_limits=np.array([np.inf, 0.8]), region=np.array([3, 0.8]),
)  # fmt: skip
solver = ml.learn(ml.problems.predictive_control(plant, name="cart"), claims=["solved", ml.claims.Quantile(0.999)])
budget = int(solver.certificate["quantile_0.999"].bound)
print(solver.certificate)

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    solver.export(folder)
    compile_it = [sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", "-fPIC", "cart.c", "-o", "cart.so", "-lm"]
    subprocess.run(compile_it, cwd=folder, check=True)  # Any C99 compiler will do.
    cart_solve = ctypes.CDLL(str(Path(folder, "cart.so"))).cart_solve

state, plan, steps, log = np.array([2.5, 0.0]), np.zeros(plant.horizon), ctypes.c_int(), []
for _ in range(70):
    status = cart_solve(state.ctypes, plan.ctypes, budget, ctypes.byref(steps))
    assert status == 0, "a real controller would fall back on the rest of its last plan"
    log.append([*state, plan[0], steps.value])
    state = A @ state + B @ plan[:1]

figure, axes = plt.subplots(4, sharex=True, figsize=(7, 7), layout="constrained")
names, limits = ["position", "speed", "force", "solver steps"], [[], [-0.8], [-1, 1], [budget]]
for ax, values, name, lines in zip(axes, np.transpose(log), names, limits, strict=True):
    ax.step(0.1 * np.arange(len(log)), values, where="post")
    ax.set(ylabel=name)
    for line in lines:
        ax.axhline(line, color="black", linestyle=":", label="certified for 99.9% of the region")
axes[-1].set(xlabel="seconds", ylim=(0, 1.4 * budget))
axes[-1].legend()
figure.savefig("controller.png", dpi=90)

assert np.abs(state).max() < 0.01 and np.abs(np.array(log)[:, 1]).max() < 0.8 + 1e-5
