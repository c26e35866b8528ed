"""`fit` reads tables as people have them, and names what it leaves out."""

import json

import numpy as np
import pandas as pd
import pytest

from mixprep import DataError, FitOptions, RunOptions, fit
from tests.sweeping.conftest import SOURCES, codes, write_csv, write_table

NAMES = [f"r{number:02}" for number in range(30)]


def fit_in(folder, losses="l.csv", **options):
    return fit(folder / "w.csv", folder / losses, None, FitOptions(**options), RunOptions(workers=1))


@pytest.fixture(scope="module")
def clean(tmp_path_factory, swarm):
    folder = tmp_path_factory.mktemp("clean")
    write_table(folder / "w.csv", SOURCES, swarm[0])
    write_table(folder / "l.csv", "ab", swarm[1])
    return fit_in(folder)


@pytest.fixture
def frames(swarm):
    runs = pd.Index(NAMES, name="run")
    return pd.DataFrame(swarm[0], runs, SOURCES), pd.DataFrame(swarm[1], runs, ["a", "b"])


FORMS = {
    "other orders": lambda w, losses: (w[::-1][SOURCES[::-1]], losses.sample(frac=1, random_state=0), {}),
    "percent": lambda w, losses: (w * 100, losses, {}),
    "percent signs": lambda w, losses: ((w * 100).map("{} %".format), losses, {}),
    "tokens": lambda w, losses: ((w * 2e9).round(), losses, {}),
    "a spreadsheet's": lambda w, losses: (w, losses, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}),
    "tabs in UTF-16": lambda w, losses: (w, losses, {"sep": "\t", "encoding": "utf-16"}),
    "pandas' positions": lambda w, losses: (w.reset_index(), losses[::-1].reset_index(), {}),
    "ids and labels": lambda w, losses: (
        w.assign(index=range(30), name="swarm", tokens=10**9),
        losses.assign(index=range(30), state="finished", step=500),
        {},
    ),
    "a seed beside percent": lambda w, losses: ((w * 100).assign(seed=range(30)), losses, {}),
    "a total": lambda w, losses: (w.assign(total=1.0), losses, {}),
    "weights beside the losses": lambda w, losses: (w, losses.join(w), {}),
    "the name comes last": lambda w, losses: (w, losses.assign(id=NAMES).set_index("a"), {}),
    "a row twice": lambda w, losses: (w, pd.concat([losses[:1] * np.nan, losses, losses[:2]]), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_clean_tables(tmp_path, frames, clean, form):
    weights, losses, format = FORMS[form](*frames)
    weights.to_csv(tmp_path / "w.csv", **format)
    losses.to_csv(tmp_path / "l.csv", **format)
    result = fit_in(tmp_path)
    assert result["weights"] == pytest.approx(clean["weights"], abs=1e-4)
    assert sorted(result["tasks"]) == ["a", "b"] and not result["left_out"]


def test_a_row_of_groups_above_the_header_is_passed_over(tmp_path, frames, clean):
    for frame, name in zip(frames, ("w.csv", "l.csv"), strict=True):
        (tmp_path / name).write_text(",Group\n" + frame.to_csv())
    assert fit_in(tmp_path)["weights"] == clean["weights"]


def test_numbers_name_runs_however_they_are_written(tmp_path, swarm):
    write_table(tmp_path / "w.csv", SOURCES, swarm[0], [f"{number:03}" for number in range(30)])
    write_table(tmp_path / "l.csv", "ab", swarm[1], [f"{number}.0" for number in range(30)])
    assert len(fit_in(tmp_path)["runs"]) == 30


def test_runs_that_failed_are_named_and_left_out(tmp_path, frames, clean):
    weights, losses = frames[0].copy(), frames[1].astype(object)
    failures = {"r01": np.nan, "r02": "crashed", "r03": np.inf, "r04": 0, "r05": 10.8, "r06": 1e9}
    for run, value in failures.items():
        losses.loc[run] = value
    losses.loc["r07", "a"] = "#N/A"
    weights.loc["r08", "web"] += 0.5
    weights.drop("r09").to_csv(tmp_path / "w.csv")
    losses.drop("r10").to_csv(tmp_path / "l.csv")
    result = fit_in(tmp_path)
    assert result["left_out"] == {
        **dict.fromkeys(["r01", "r02", "r03", "r04", "r10"], "no_losses"),
        "r05": "diverged",
        "r06": "diverged",
        "r08": "bad_weights",
        "r09": "no_weights",
    }
    assert all(run in " ".join(result["warnings"]) for run in [*result["left_out"], "r07: a"])
    assert result["weights"] == pytest.approx(clean["weights"], abs=0.03)


def test_a_run_that_is_bad_for_its_weights_has_not_diverged(tmp_path, swarm):
    shares = np.vstack(
        [swarm[0][:26], [[0.0, 0.5, 0.5], [0.001, 0.2, 0.799], [0.002, 0.9, 0.098], [0, 0, 1]]]
    )
    write_table(tmp_path / "w.csv", SOURCES, shares)
    write_table(tmp_path / "l.csv", "a", (shares[:, :1] + 0.01) ** -0.5)
    assert not fit_in(tmp_path)["left_out"]


def test_predictions_follow_the_file_whatever_its_columns(tmp_path, frames):
    weights, losses = frames
    weights.to_csv(tmp_path / "w.csv")
    losses.to_csv(tmp_path / "l.csv")
    other = str(tmp_path / "other.csv")
    (weights[::-1][SOURCES[::-1]] * 100).to_csv(other, index=False)
    assert fit_in(tmp_path, predict=other)["predictions"] == pytest.approx(
        losses[::-1].mean(axis=1), abs=0.03
    )
    (weights / 2).assign(books=0.5).to_csv(other)
    with pytest.raises(DataError, match="gives weight to 'books', which is no source"):
        fit_in(tmp_path, predict=other)
    weights.rename(columns={"math": "maths"}).to_csv(other)
    with pytest.raises(DataError, match=r"no column for the source 'math'\. Did you mean 'maths'"):
        fit_in(tmp_path, predict=other)


def test_a_folder_of_trainer_states(tmp_path, swarm, clean):
    def save(folder, step, losses):
        history = [{"step": 1, "eval_a_loss": 9, "eval_b_loss": 9}, {"step": step, "loss": 1}]
        history.append({"step": step, "eval_loss": 1, "eval_a_loss": losses[0], "eval_b_loss": losses[1]})
        (tmp_path / "runs" / folder).mkdir(parents=True, exist_ok=True)
        state = json.dumps({"max_steps": 100, "log_history": history})
        (tmp_path / "runs" / folder / "trainer_state.json").write_text(state)

    write_table(tmp_path / "w.csv", SOURCES, [*swarm[0], *swarm[0][:2]], [*NAMES, "early", "damaged"])
    for number, (name, losses) in enumerate(zip(NAMES, swarm[1], strict=True)):
        save(f"{name}/checkpoint-20", 20, losses + 1)
        save(name if number % 2 else f"{name}/checkpoint-100", 100, losses)
    save("early/checkpoint-20", 20, swarm[1][0])
    save("damaged", 100, swarm[1][0])
    (tmp_path / "runs/damaged/trainer_state.json").write_text("{")
    result = fit_in(tmp_path, "runs")
    assert result["weights"] == clean["weights"] and list(result["tasks"]) == ["a", "b"]
    assert set(result["left_out"]) == {"early", "damaged"} and {"stopped_early", "damaged_state"} <= codes(
        result
    )


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (["run", "a"], [["x", 1], ["y", 2]], "no run is in both tables"),
        (["run", "a"], [["r00", 1], ["r00", 2]], "has the run 'r00' twice"),
        (["run", "a"], [["", 1], ["", 2]], "line 2: the run has no name"),
        (["run", "a", "a"], [["r00", 1, 2]], "two columns named 'a'"),
        (["run", "a"], [["r00", 1, 2]], "line 2: it has 3 cells"),
        (["run", "a"], [], "holds no table"),
        (["r00", "2.5"], [["r01", 2.4]], "starts with numbers"),
        (["run", "a"], [[name, 1] for name in NAMES], "no loss differs"),
        (["run", "a"], [[name, "done"] for name in NAMES], "no loss differs"),
        (["run", "a"], [["r00", 1], ["r01", 2]], r"only 2 run\(s\) can be used"),
    ],
)
def test_a_table_that_cannot_be_used_is_explained(tmp_path, swarm, header, rows, message):
    write_table(tmp_path / "w.csv", SOURCES, swarm[0])
    write_csv(tmp_path / "l.csv", header, rows)
    with pytest.raises(DataError, match=message):
        fit_in(tmp_path)
