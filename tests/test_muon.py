import pytest
from jobs import MLA, composer, run


@pytest.fixture(scope="module")
def step():
    return composer().optimizer


@pytest.mark.parametrize(
    ("settings", "pflop"),
    [({}, 47.5), ({"fuse_gate_up": True}, 87.1), ({"ns_variant": "symmetric"}, 34.1), ({"ns_variant": "gram"}, 20.8)],
)
def test_kimis_expert_flops_are_those_of_the_gram_newton_schulz_post(settings, pflop):
    assert round(composer(optimizer=settings).optimizer.expert_ns_flops / 1e15, 1) == pflop


def test_the_step_is_near_the_published_fifth_of_a_second(step):
    assert 0.15 < step.time_s < 0.35
    assert max(step.compute_s, step.communication_s) < step.time_s < step.compute_s + step.communication_s


def test_each_gpu_sends_all_but_its_own_share_of_its_rows_twice(step):
    assert step.expert_all_to_all_bytes_per_gpu == 1_014_686_023_680 / 256 * 2 * 31 / 32 * 2


def test_one_task_in_flight_overlaps_nothing(step):
    serial = composer(optimizer__in_flight=1).optimizer
    assert serial.time_s == pytest.approx(serial.compute_s + serial.communication_s)
    assert serial.time_s > composer(optimizer__in_flight=2).optimizer.time_s > step.time_s


def test_only_shard_width_speeds_it_up_unless_replicas_share(step):
    assert 0.5 < composer(layout__expert_shard=64).optimizer.time_s / step.time_s < 0.7
    doubled = {"cluster__gpus": 1024, "training__global_batch": 2048}
    assert composer(**doubled).optimizer.time_s == pytest.approx(step.time_s, rel=0.005)
    assert composer(optimizer__share_across_replicas=True).optimizer.compute_s < 0.8 * step.compute_s


def test_whole_experts_stay_where_they_are_and_are_owned_unevenly():
    whole = composer(layout__expert_split="experts").optimizer
    assert whole.expert_all_to_all_bytes_per_gpu == 0
    assert sum(m.owned for m in whole.matrices if m.weights == "experts") == 60 * 3 * 2  # 48 experts over 32 ranks


def test_heads_that_a_shard_holds_whole_do_not_travel(step):
    heads = [m for m in step.matrices if (m.rows, m.columns) == (192, 1536)]
    assert [(m.owned, m.sent_bytes_per_gpu) for m in heads] == [(61 * 64 // 32, 0)]
    whole = [m for m in composer(optimizer__per_head=False).optimizer.matrices if (m.rows, m.columns) == (12288, 1536)]
    assert [(m.count, m.owned) for m in whole] == [(61, 2)]


def test_redundant_ranks_do_everything_and_owners_need_no_all_to_all(step):
    redundant, owner = (composer(optimizer__distribution=name).optimizer for name in ("redundant", "owner"))
    assert sum(m.ns_flops_per_gpu for m in redundant.matrices if m.weights == "experts") == step.expert_ns_flops // 8
    assert redundant.all_to_all_bytes_per_gpu == owner.all_to_all_bytes_per_gpu == 0
    assert redundant.time_s > 10 * step.time_s


def test_owners_are_dealt_the_costliest_matrices_first():
    result = run(MLA, layout={"sharding": "zero1", "ep": 2}, optimizer__name="muon", optimizer__per_head=False)
    assert result.scenario.optimizer.distribution == "owner"
    hands = [0] * 16
    dense = [m for m in result.optimizer.matrices if m.weights == "dense"]
    costs = [5 * (4 * max(m.rows, m.columns) + 2 * min(m.rows, m.columns)) * min(m.rows, m.columns) ** 2 for m in dense]
    for cost in sorted((cost for cost, m in zip(costs, dense, strict=True) for _ in range(m.count)), reverse=True):
        hands[hands.index(min(hands))] += cost
    assert sum(m.ns_flops_per_gpu for m in dense) == max(hands)
    assert not any(m.sent_bytes_per_gpu for m in result.optimizer.matrices)


def test_muon_keeps_one_moment_where_adamw_keeps_two():
    muon, adamw = (composer(optimizer__name=name).memory.breakdown_gib for name in ("muon", "adamw"))
    assert adamw["optimizer"] == 2 * adamw["weights"]
    embeddings = 2 * 163_840 * 7168 / 32 * 4 / 2**30
    assert muon["optimizer"] == pytest.approx(muon["weights"] + embeddings, abs=0.001)


def test_under_zero1_an_owner_stores_the_state_of_whole_matrices():
    model = {"layers": 1, "hidden": 4096, "heads": 32, "ffn": 16384, "vocab": 1024}
    state = run(model, layout__sharding="zero1", optimizer__name="muon").memory.breakdown_gib["optimizer"] * 2**30
    largest, embeddings = 4096 * 16384, 2 * 1024 * 4096  # of seven matrices on 16 ranks; AdamW's, shared evenly
    assert state == pytest.approx(largest * 8 + embeddings * 12 / 16, rel=1e-4)
