"""What `fit` finds, on published runs and on made-up losses whose best mixture is known."""

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.optimize import minimize
from scipy.special import rel_entr
from scipy.stats import spearmanr

from mixprep import FitOptions, OptionError, RunOptions, fit
from mixprep.plots.figure import plot_style
from mixprep.sweeping.plots import fit_plots
from mixprep.sweeping.shares import settle
from tests.plots.layout import HARD_NAMES, layout_faults
from tests.sweeping.conftest import SOURCES, codes, write_table


@pytest.fixture
def fitted(tmp_path):
    def call(shares, losses, sources=None, names=None, **options):
        write_table(tmp_path / "w.csv", sources or [f"s{at}" for at in range(shares.shape[1])], shares)
        write_table(tmp_path / "l.csv", names or [f"t{at}" for at in range(losses.shape[1])], losses)
        return fit(tmp_path / "w.csv", tmp_path / "l.csv", None, FitOptions(**options), RunOptions(workers=1))

    return call


def proposal(result):
    return np.array(list(result["weights"].values()))


def test_64_runs_of_regmix_rank_its_256_test_runs(shared, tmp_path, cli):
    data = shared / "data/regmix"
    pd.read_csv(data / "train_mixture_1m.csv")[:64].to_csv(tmp_path / "w.csv", index=False)
    tables = tmp_path / "w.csv", data / "train_pile_loss_1m.csv"
    result = cli("fit", *tables, "--predict", data / "test_mixture_1m.csv", "--json").json
    measured = pd.read_csv(data / "test_pile_loss_1m.csv", index_col=0).mean(axis=1)
    assert spearmanr(result["predictions"], measured)[0] >= 0.95
    assert np.abs(result["predictions"] - measured).mean() < 0.1
    assert len(result["runs"]) == 64 and set(result["left_out"].values()) == {"no_weights"}


TRANSFER = np.random.default_rng(1).gamma(0.5, size=(5, 3)) + 2 * np.eye(5, 3)
LAWS = {
    "power": lambda p: 2 + (p @ TRANSFER + 0.02) ** -0.4,
    "log-linear": lambda p: 2 + np.exp(-2 * p @ TRANSFER),
    "own source": lambda p: 2 + np.arange(1, 6) / 3 * (p + 0.01) ** -0.2,
    "cross-entropy": lambda p: -np.log(p + 0.01) @ np.array([[0.4, 0.3, 0.15, 0.1, 0.05]]).T,
    "bowl": lambda p: 3 + 4 * ((p - [0.1, 0.4, 0.05, 0.3, 0.15]) ** 2).sum(axis=-1, keepdims=True),
}


@pytest.mark.parametrize("cap", [1, 0.12])
@pytest.mark.parametrize("law", LAWS)
def test_it_finds_the_best_mixture_within_the_caps(fitted, law, cap):
    random, losses = np.random.default_rng(2), LAWS[law]
    shares = random.dirichlet(np.full(5, 0.7), 48)
    measured = losses(shares)
    result = fitted(shares, measured + random.normal(0, 0.005, measured.shape), max_share=(f"s1={cap}",))
    best = minimize(
        lambda p: losses(p).mean() + 0.05 * rel_entr(p, shares.mean(axis=0)).sum(),
        np.array([0.3, 0.1, 0.2, 0.2, 0.2]),
        bounds=[(1e-9, cap if at == 1 else 1) for at in range(5)],
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-12,
    ).x
    assert np.abs(proposal(result) - best).max() < 0.03
    assert result["weights"]["s1"] <= cap and proposal(result).sum() == pytest.approx(1)
    assert not result["left_out"]


@pytest.mark.parametrize(("runs", "sources"), [(12, 3), (24, 5), (64, 17)])
def test_noise_gets_no_proposal(fitted, runs, sources):
    for seed in range(4):
        random = np.random.default_rng(seed)
        result = fitted(random.dirichlet(np.full(sources, 0.5), runs), random.normal(3, 0.1, (runs, 2)))
        assert result["weights"] is None
        assert "can't tell good mixtures from bad" in result["warnings"][-1]


def test_a_poor_fit_fails_where_a_config_is_asked_for(cli, tmp_path, swarm):
    weights = write_table(tmp_path / "w.csv", SOURCES, swarm[0])
    losses = write_table(tmp_path / "l.csv", ["a"], np.random.default_rng(0).normal(3, 0.1, (30, 1)))
    assert "Train more runs" in cli("fit", weights, losses).err
    outcome = cli("fit", weights, losses, "--out", tmp_path / "best.yaml", "--json", status=1)
    assert outcome.json["weights"] is None and not (tmp_path / "best.yaml").exists()


def test_tasks_can_be_chosen_and_weighted(fitted, swarm):
    first, mostly, both = (fitted(*swarm, tasks=tasks) for tasks in [("t0",), ("t*", "t0=3"), ()])
    assert list(first["tasks"]) == ["t0"] and mostly["tasks"]["t0"]["weight"] == 0.75
    assert first["weights"]["s0"] > mostly["weights"]["s0"] > both["weights"]["s0"]
    with pytest.raises(OptionError, match=r"--tasks names 't00', which is not there\. Did you mean 't0'"):
        fitted(*swarm, tasks=("t00",))
    with pytest.raises(OptionError, match="--tasks gives each task the weight 0"):
        fitted(*swarm, tasks=("t0=0",))


def test_a_score_counts_like_the_loss_that_it_mirrors(fitted, swarm):
    shares, losses = swarm
    plain, mirrored = fitted(shares, losses), fitted(shares, losses * [1, -1], higher_is_better=("t1",))
    assert mirrored["weights"] == plain["weights"]
    assert mirrored["tasks"]["t1"]["effects"]["s1"] == -plain["tasks"]["t1"]["effects"]["s1"] > 0


def test_the_range_of_a_proposal_grows_with_the_noise(fitted, swarm):
    shares, losses = swarm
    noise = np.random.default_rng(0).normal(0, 0.04, losses.shape)
    quiet, noisy = (fitted(shares, each)["sources"]["s0"] for each in (losses, losses + noise))
    assert 0 < 3 * (quiet["high"] - quiet["low"]) < noisy["high"] - noisy["low"]


def test_a_runs_own_loss_has_no_part_in_its_held_out_prediction(fitted, swarm):
    shares, losses = swarm
    moved = losses.copy()
    moved[4, 0] += 0.1
    before, after = (fitted(shares, each)["tasks"]["t0"]["predicted"] for each in (losses, moved))
    assert before[4] == after[4] and before != after


def test_kl_holds_the_proposal_near_the_start(fitted, swarm):
    assert proposal(fitted(*swarm, kl=1000)) == pytest.approx(swarm[0].mean(axis=0), abs=0.002)


def test_caps_that_leave_no_mixture_are_refused(fitted, swarm):
    with pytest.raises(OptionError, match=r"can fill only 60\.0%"):
        fitted(*swarm, max_share=("s*=20%",))


def test_settled_weights_sum_to_one_within_their_caps():
    random = np.random.default_rng(0)
    for _ in range(100):
        caps = (random.dirichlet(np.ones(8)) * random.uniform(1.01, 4)).clip(1e-6, 1)
        weights = settle(random.dirichlet(np.full(8, 0.02)), caps)
        assert (weights * 1e6).round().sum() == 1e6 and (weights <= caps).all() and weights.all()


def test_out_replaces_only_an_earlier_proposal(cli, tmp_path, swarm):
    tables = (
        write_table(tmp_path / "w.csv", SOURCES, swarm[0]),
        write_table(tmp_path / "l.csv", "ab", swarm[1]),
    )
    shown = cli("fit", *tables, "--out", tmp_path / "best.yaml").out
    assert "when resampled" in shown and "Expected mean loss" in shown
    result = cli("fit", *tables, "--out", tmp_path / "best.yaml", "--json").json
    written = yaml.safe_load((tmp_path / "best.yaml").read_text())["sources"]
    assert {entry["name"]: entry["weight"] for entry in written} == result["weights"]
    assert "is no earlier proposal" in cli("fit", *tables, "--out", tables[1], status=1).err


def test_the_plots_have_room_for_any_name(fitted, tmp_path):
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(len(HARD_NAMES)), 36)
    losses = 3 - np.sqrt(shares[:, :4])
    losses[0, 0] = np.nan
    plots = str(tmp_path / "plots")
    result = fitted(shares, losses, HARD_NAMES, HARD_NAMES[-4:], plots=plots, max_share=("*=30%",))
    assert "missing_losses" in codes(result)
    assert "<script>" not in (tmp_path / "plots/report.html").read_text()
    with plot_style():
        faults = {plot.file: layout_faults(plot.render()) for plot in fit_plots(result)}
    assert faults == {"proposal.png": [], "held_out.png": [], "effects.png": []}
