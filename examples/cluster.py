"""Certifying on a Dask cluster gives the certificate of a single process. It needs `pip install ".[cluster]"`."""

from distributed import Client, LocalCluster

import markov_l2o as ml

if __name__ == "__main__":
    problem, algorithm = ml.problems.lasso(rows=12, dimension=8), ml.algorithms.FISTA()
    # For a real cluster, pass its scheduler's address to Client.
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        certificate = ml.certify(problem, algorithm, 20_000, executor=client.get_executor())
    print(certificate)
    assert certificate.to_dict() == ml.certify(problem, algorithm, 20_000).to_dict()
