"""Start-up times, and how time and memory grow. Each line is a fresh process."""

from timing import command, header, python, row

JOB = """
import time, markov_l2o as ml
problem, verb = ml.problems.lasso(dimension={dimension}).replace({changes}), ml.{verb}
start = time.perf_counter()
verb(problem, {arguments})
print(time.perf_counter() - start)
"""
NEVER = "stop=ml.stop.never(), t_max={}"
FISTA = "ml.algorithms.FISTA(), {}"
JOBS = {
    "certify FISTA, N = 1,000, d = 70, 200 steps": ("certify", 70, NEVER.format(200), FISTA.format(1000)),
    "ten times N": ("certify", 70, NEVER.format(200), FISTA.format(10_000)),
    "ten times d": ("certify", 700, NEVER.format(200), FISTA.format(1000)),
    "ten times t_max": ("certify", 70, NEVER.format(2000), FISTA.format(1000)),
    "learn lasso, t_max = 600": ("learn", 70, "", ""),
    "learn lasso, t_max = 6,000": ("learn", 70, "t_max=6000", ""),
    "learn and certify lasso, N = 1,000,000": ("learn", 70, "", "n=10**6"),
}
IMPORT = (
    "import pyro, time; start = time.perf_counter(); import markov_l2o as ml; {}; print(time.perf_counter() - start)"
)

if __name__ == "__main__":
    header("Start-up", "Seconds")
    row("`markov-l2o --help`", min(command("--help")[0] for _ in range(3)))
    for label, names in [
        ("`import markov_l2o`, after Pyro", "pass"),
        ("and its verbs", "ml.learn, ml.sample, ml.certify"),
    ]:
        row(label, min(float(python("-c", IMPORT.format(names))[1]) for _ in range(2)))
    header("Job", "Seconds", "Peak GB")
    for label, (verb, dimension, changes, arguments) in JOBS.items():
        _, seconds, peak = python(
            "-c", JOB.format(verb=verb, dimension=dimension, changes=changes, arguments=arguments)
        )
        row(label, float(seconds), peak)
