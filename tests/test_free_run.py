import numpy as np
import pytest

from experiments import free_run


@pytest.mark.slow
def test_both_models_forecast_a_first_order_plant_to_near_its_noise(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    u, y = np.repeat(rng.uniform(0, 10, 60), 10), np.zeros(600)
    for t in range(599):
        y[t + 1] = 0.9 * y[t] + 0.1 * u[t]
    table = np.column_stack([u, y + rng.normal(0, 0.02, 600)])
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header="u,y", comments="")
    saved = {}
    monkeypatch.setattr(free_run, "save", saved.__setitem__)
    monkeypatch.setattr("sys.argv", ["free_run", str(tmp_path / "log.csv"), "y", "u"])
    free_run.main()
    assert [row["seed"] for row in saved["free_run_log"]] == [0, 1, 2]
    assert all(row["rlloop"] < 0.1 and row["least_squares"] < 0.1 for row in saved["free_run_log"])
