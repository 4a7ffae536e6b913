"""Uneven documents, against a Monte Carlo of real packing; and files of their lengths."""

import json
import re
from functools import cache

import numpy as np
import packing
import pytest
from jobs import DENSE, MOE, run, small
from search_trees import random_layouts, shares_of_simulated, solver_for

import planner
from planner.studies.search.limits import TIME
from planner.views.dashboard.state import State
from planner.workload.document_luck import Lockstep, lockstep, pacing_window, waits
from planner.workload.documents import document_span, mean_over_tokens
from planner.workload.layers.attention import causal_keys
from planner.workload.legality import legal_job

SEQ_LEN = 32768
SAMPLE = [120, 4800, 950, 1234, 31000, 77, 2048, 15500, 640, 3300]


def documents(mean, sigma, seq_len=SEQ_LEN):
    return {"seq_len": seq_len, "global_batch": 64, "document_len": mean, "document_sigma": sigma}


@cache
def packs(mean, sigma):
    return packing.packed(mean, sigma, SEQ_LEN, sequences=1500)


@cache
def pairs(mean, sigma, cp, window=0):
    return packing.pairs_by_cp_rank(packs(mean, sigma), SEQ_LEN, cp, window)


@pytest.mark.parametrize("sigma", [0.5, 1, 1.5])
@pytest.mark.parametrize("window", [0, 2048])
def test_a_query_sees_as_many_keys_as_in_real_packing(sigma, window):
    training = small(training=documents(4096, sigma)).training
    tokens = sum(pack.sum() for pack in packs(4096, sigma))
    keys = mean_over_tokens(training, lambda length: causal_keys(length, window))
    assert keys == pytest.approx(pairs(4096, sigma, 1, window).sum() / tokens, rel=0.03)


def test_the_span_of_documents_that_are_never_cut():
    assert document_span(small(training=documents(100, 1, 2**24)).training) == pytest.approx(100 * np.e)


@pytest.mark.parametrize("mean", [1, 4096, SEQ_LEN, 2**26])
def test_the_span_is_continuous_at_even_documents_and_never_beyond_a_sequence(mean):
    spans = [document_span(small(training=documents(mean, sigma)).training) for sigma in (0, 1e-9, 1e-3, 4)]
    assert spans[0] == min(mean, SEQ_LEN)
    assert spans[1:3] == pytest.approx([spans[0]] * 2, rel=1e-3)
    assert 0 < spans[3] <= SEQ_LEN


@pytest.mark.parametrize("sigma", [0.5, 1, 1.5])
@pytest.mark.parametrize(
    ("sequences", "microbatches", "cp", "together", "dp", "stages"),
    [
        (1, 2, 1, 32, 32, 1),  # FSDP
        (1, 8, 1, 1, 32, 1),  # ZeRO-1
        (2, 8, 1, 8, 64, 1),  # ZeRO-1 with EP
        (1, 4, 8, 1, 1, 1),
        (1, 4, 8, 8, 8, 1),
        (1, 16, 1, 1, 1, 4),
        (1, 16, 1, 8, 16, 4),
    ],
)
def test_the_wait_is_that_of_real_packing(sigma, sequences, microbatches, cp, together, dp, stages):
    scenario = small(DENSE, training=documents(4096, sigma))
    meeting = Lockstep(sequences, microbatches, cp, together, dp, stages, pacing_window(stages, 1), fill=stages - 1)
    sampled = packing.mean_wait(pairs(4096, sigma, cp), sequences, microbatches, together, dp, stages)
    assert sum(waits(scenario.model, scenario.training, meeting)) == pytest.approx(sampled, rel=0.3)


@pytest.mark.parametrize(
    ("layout", "together"),
    [
        ({}, 16),
        ({"dense_shard": 4, "expert_shard": 4}, 4),
        ({"tp": 2, "cp": 2}, 4),
        ({"sharding": "zero1"}, 1),
        ({"sharding": "zero1", "ep": 8}, 8),
        ({"sharding": "zero1", "ep": 8, "tp": 2}, 4),
    ],
    ids=str,
)
def test_the_ranks_that_meet_in_every_layer(layout, together):
    assert lockstep(legal_job(small(MOE, layout=layout))).together == together


@pytest.mark.parametrize(
    ("gpus", "layout", "account"),
    [(8, {}, "dp"), (4, {"pp": 4}, "bubble"), (4, {"cp": 4}, "cp"), (4, {"cp": 4, "cp_mode": "all-to-all"}, None)],
)
def test_a_step_costs_the_span_and_then_the_wait(gpus, layout, account):
    uneven = run(DENSE, cluster__gpus=gpus, layout=layout, training=documents(4096, 1))
    span = round(document_span(uneven.scenario.training))
    even = run(DENSE, cluster__gpus=gpus, layout=layout, training=documents(span, 0))
    grown = [part for part, time_s in uneven.step.breakdown_s.items() if time_s > 1.01 * even.step.breakdown_s[part]]
    assert grown == ([account] if account else [])
    assert sum(uneven.step.breakdown_s.values()) == pytest.approx(uneven.step.time_s)
    assert any("longest documents" in warning for warning in uneven.warnings) == bool(account)


@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5", "kimi-k2"])
def test_no_luck_is_worse_than_sequences_of_one_document(model):
    job = {"cluster__gpus": 64, "layout": {"cp": 4, "ep": 8, "sharding": "zero1"}}
    lengths = {"seq_len": 262144, "global_batch": 16, "document_len": 32768, "document_sigma": 1.2}
    shape = {"base": model, "layers": 4}
    uneven = run(shape, training=lengths, **job).step.time_s
    worst = run(shape, training=lengths | {"document_len": 262144, "document_sigma": 0}, **job).step.time_s
    assert 0.8 * worst < uneven < 1.005 * worst


def test_the_warning_says_how_to_plan_for_a_balanced_loader():
    uneven = run(DENSE, cluster__gpus=8, training=documents(4096, 1))
    [warning] = [warning for warning in uneven.warnings if "longest documents" in warning]
    share, span = map(int, re.search(r"(\d+)% .* training.document_len = (\d+)", warning).groups())
    balanced = run(DENSE, cluster__gpus=8, training=documents(span, 0))
    assert balanced.step.time_s / uneven.step.time_s == pytest.approx(1 - share / 100, abs=0.01)


@pytest.mark.thorough
def test_the_searchs_bounds_hold_and_count_the_wait():
    solver = solver_for(small(DENSE, cluster__gpus=8, training=documents(4096, 1) | {"global_batch": 8}))
    shares = shares_of_simulated(solver, random_layouts(solver, 8))
    assert np.median(shares[:, TIME]) > 0.9


def test_a_spread_without_a_mean_gets_a_warning():
    warnings = run(DENSE, training__document_sigma=1).warnings
    assert "training.document_sigma: no effect with no training.document_len." in warnings


# Files of lengths


def from_file(path, text, **changes):
    path.write_bytes(text.encode())
    return small(DENSE, training=documents(512, 0.1), training__document_lengths=str(path), **changes)


def figures(scenario):
    return scenario.training.document_len, scenario.training.document_sigma


def test_a_log_normal_sample_gives_its_own_figures(tmp_path):
    text = "\n".join(map(str, packing.lengths(4096, 1.2, 20_000)))
    assert figures(from_file(tmp_path / "lengths.txt", text)) == pytest.approx((4096, 1.2), rel=0.03)


@pytest.mark.parametrize("lengths", [SAMPLE, [200] * 99 + [10**7], [5] * 10 + [8000] * 10, [700, 700], [10**6, 10**7]])
def test_any_file_gives_attention_its_own_span(tmp_path, lengths):
    cut = np.minimum(lengths, SEQ_LEN)
    scenario = from_file(tmp_path / "lengths.json", json.dumps(lengths))
    assert document_span(scenario.training) == pytest.approx((cut**2).sum() / cut.sum(), rel=0.005)


@pytest.mark.parametrize(
    ("start", "row"),
    [
        ("\ufeff", "{n}\r\n"),
        ("# sampled in 2026\nsize\n", "{n}.0\n\n"),
        ("", "{n:.18e}\n"),
        ("length\n", "{n:,}\n"),
        ("id,Num Tokens\n", '7,"{n:,}"\n'),
        ("Our data;\n\nlength;id\n", "{n};7\n;\n"),
        ("\ttokens\n", "7\t{n}\n"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, start, row):
    saved = from_file(tmp_path / "saved.csv", start + "".join(row.format(n=n) for n in SAMPLE))
    assert figures(saved) == figures(from_file(tmp_path / "clean.json", json.dumps(SAMPLE, indent=1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least 2 lengths"),
        ("100\n-5\n", 'line 2: "-5" is not a whole number'),
        ("100\n2.5\n", 'line 2: "2.5"'),
        ("id,size\n1,100\n2,200\n", "a column named length"),
        ("1,100\n2,200\n", "could be two columns"),
        ("[[5, 6], [7, 8]]", r"item 1: .\[5, 6]. is not a whole number"),
        ("10\n20\n30\n60\n", "the total of the others"),
        ("length,tokens\n1,2\n", "could be in length or tokens"),
        ("length,count\n100,9000\n8000,2\n", "named count, it looks like a histogram"),
        ("id,length\n1,1,234\n", "line 2 has 3 cells"),
        ("1\n" * 2**21 + "1", "larger than the limit of 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(planner.ScenarioError, match=f"training.document_lengths = .*{message}"):
        from_file(tmp_path / "bad.csv", text)


def test_a_figure_that_is_set_later_wins_over_the_file(tmp_path):
    path, text = tmp_path / "lengths.json", json.dumps(SAMPLE)
    _, sigma = figures(from_file(path, text))
    assert figures(from_file(path, text, training__document_len=9)) == (9, sigma)
    with pytest.raises(planner.ScenarioError, match="no effect"):
        from_file(path, text, training__document_sigma=0, training__document_len=9)


@pytest.mark.parametrize("sigma", [0, 0.5])
def test_with_a_spread_of_ones_own_a_file_still_gives_its_span(tmp_path, sigma):
    scenario = from_file(tmp_path / "lengths.json", json.dumps(SAMPLE), training__document_sigma=sigma)
    cut = [min(length, scenario.training.seq_len) for length in SAMPLE]
    assert scenario.training.document_sigma == sigma
    assert document_span(scenario.training) == pytest.approx(sum(n * n for n in cut) / sum(cut), rel=1e-3)


@pytest.mark.parametrize("full", [30, 50, 90, 99])
def test_a_mix_of_short_and_full_length_documents_gives_its_span(tmp_path, full):
    seq_len = from_file(tmp_path / "lengths.json", "[1, 2]").training.seq_len
    lengths = [seq_len] * full + [seq_len // 40] * (100 - full)
    training = from_file(tmp_path / "mix.json", json.dumps(lengths)).training
    assert document_span(training) == pytest.approx(sum(n * n for n in lengths) / sum(lengths), rel=2e-3)


def test_the_file_is_found_beside_the_scenario_and_the_echo_does_without_it(tmp_path):
    (tmp_path / "lengths.json").write_text(json.dumps(SAMPLE))
    (tmp_path / "job.toml").write_text('extends = "one-node"\ntraining.document_lengths = "lengths.json"\n')
    scenario = planner.load(tmp_path / "job.toml")
    (tmp_path / "lengths.json").unlink()
    assert figures(planner.load(scenario.to_dict())) == figures(scenario) != (None, 0)
    with pytest.raises(planner.ScenarioError, match="cannot be read"):
        planner.load(tmp_path / "job.toml")


def test_each_phase_cuts_the_files_documents_at_its_own_length(tmp_path):
    phases = [{"name": "short", "training": {"seq_len": 2048}}, {"name": "long", "training": {"seq_len": 8192}}]
    scenario = from_file(tmp_path / "lengths.json", json.dumps(SAMPLE), phase=phases)
    direct, echoed = (
        [figures(planner.load(source, {"phase": name})) for name in ("short", "long")]
        for source in (scenario.written, scenario.to_dict())
    )
    assert direct == echoed
    assert direct[0] != direct[1]


@pytest.mark.parametrize("key", ["training.document_lengths", "phase.a.training.document_lengths"])
def test_the_dashboard_reads_no_file_of_lengths(tmp_path, key):
    (tmp_path / "lengths.json").write_text(json.dumps(SAMPLE))
    with pytest.raises(planner.ScenarioError, match="this page reads no paths"):
        State(changes={key: str(tmp_path / "lengths.json")}).read({})
