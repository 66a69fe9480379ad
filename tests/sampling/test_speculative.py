"""Whatever the draft model is, the tokens that come out follow the target."""

import math

import pytest
import torch

from kernelgen import sampling
from tests.sampling.oracle import assert_drawn_from, chance_of, logits_of


def chains(rows, size, device, is_certain=False):
    """Two drafts a row, from a model that is somewhat like the target. Gives the target too."""
    logits = torch.stack([logits_of("peaked", size) / 2 for _ in range(3)])
    target, draft = logits.softmax(1), (logits[:2] + torch.randn(2, size)).softmax(1)
    ids = draft.argmax(1).expand(rows, 2) if is_certain else draft.multinomial(rows, True).T
    draft_probs = None if is_certain else draft.to(device).expand(rows, -1, -1)
    return (draft_probs, ids.to(device), target.to(device).expand(rows, -1, -1)), target.double()


@pytest.mark.parametrize("is_certain", [False, True])
def test_the_output_follows_the_target(device, draws, is_certain):
    inputs, target = chains(draws, 2051 if draws > 1000 else 9, device, is_certain)
    tokens, _, emitted = sampling.chain_speculative_sampling(*inputs)
    assert torch.equal((tokens >= 0).sum(1), emitted.long() + 1)
    is_kept = torch.arange(2, device=device) < emitted[:, None]
    assert torch.equal(tokens[:, :2][is_kept], inputs[1][is_kept])
    for place, column in enumerate(tokens.T):
        if len(column := column[column >= 0]) >= 20:
            assert_drawn_from(column, target[place])


def test_the_drafter_may_share_the_seed(device, draws):
    draft, target = torch.tensor([[0.5, 0.5], [0.25, 0.75]], device=device)
    draft, targets, seeds = draft.expand(draws, 1, 2), target.expand(draws, 2, 2), {"seed": 5}
    ids = sampling.sampling_from_probs(draft[:, 0], **seeds)[:, None]
    tokens = sampling.chain_speculative_sampling(draft, ids, targets, **seeds)[0]
    assert_drawn_from(tokens[:, 0], target.cpu().double())


def test_the_counts_match_the_overlap_of_the_models(hardware):
    rows = 20_000
    inputs, target = chains(rows, 300, hardware)
    assert chance_of(inputs[1][:, 0], target[0]) < 1e-9  # so keeping every draft would not pass
    first, second = torch.minimum(inputs[0][0].cpu(), target[:2]).sum(1).tolist()
    _, accepted, emitted = sampling.chain_speculative_sampling(*inputs)
    none, both = (1 - first) * (1 - second), first * second
    assert_drawn_from(accepted, torch.tensor([none, 1 - none - both, both]))
    assert_drawn_from(emitted, torch.tensor([1 - first, first - both, both]))


def certain(device, ids):
    """The target wants the tokens 2, 0, 3 and 1, and the draft model likes all alike."""
    target = torch.eye(5, device=device)[[2, 0, 3, 1]].repeat(len(ids), 1, 1)
    return torch.full_like(target[:, 1:], 0.2), torch.tensor(ids, device=device).int(), target


def test_refusals_padding_and_totals(device):
    inputs = certain(device, [[2, 0, 3], [2, 4, 3], [1, 0, 3], [2, -1, -1]])
    totals = torch.full((2, 4), 10, dtype=torch.int32, device=device)
    tokens, accepted, emitted = sampling.chain_speculative_sampling(*inputs, *totals)
    assert tokens.dtype is torch.int32
    assert tokens.tolist() == [[2, 0, 3, 1], [2, 0, -1, -1], [2, -1, -1, -1], [2, 0, -1, -1]]
    assert totals.tolist() == [accepted.tolist(), emitted.tolist()]
    assert totals.tolist() == [[13, 12, 12, 11], [13, 11, 10, 11]]


def test_no_drafts_and_no_rows(device):
    draft, ids, target = certain(device, [[2, 0, 3]])
    verify = sampling.chain_speculative_sampling
    assert verify(draft[:, :0], ids[:, :0], target[:, :1])[0].tolist() == [[2]]
    assert verify(draft[:0], ids[:0], target[:0])[0].shape == (0, 4)


def test_a_row_with_a_seed_gives_the_same_in_any_batch_and_layout(hardware):
    (draft, ids, target), _ = chains(50, 1001, hardware)
    draft, target, seed = draft.bfloat16(), target.bfloat16(), torch.arange(50, device=hardware)
    whole = sampling.chain_speculative_sampling(draft, ids, target, seed=seed)[0]
    draft, target = (each[9:].mT.contiguous().mT for each in (draft, target))
    for probs in target, target.float():
        part = sampling.chain_speculative_sampling(draft, ids[9:], probs, seed=seed[9:])[0]
        assert torch.equal(part, whole[9:])


@pytest.mark.parametrize(
    ("spoiled", "value", "error", "message"),
    [
        (1, 5, IndexError, r"draft_token_ids\[1, 1\] is 5"),
        (0, math.nan, ValueError, r"target_probs\[1, 1\]"),
        (0, -1, ValueError, r"target_probs\[1, 1\]"),
        (2, math.inf, ValueError, r"target_probs\[1, 1\]"),
        (2, 0, ValueError, r"target_probs\[1, 1\] is all 0"),
    ],
)
def test_bad_data_raises(device, spoiled, value, error, message):
    inputs = certain(device, [[2, 0, 3]] * 2)
    inputs[spoiled][1, 1] = value
    with pytest.raises(error, match=message):
        sampling.chain_speculative_sampling(*inputs)
        sampling.check()


def test_a_bad_shape_is_named():
    draft, ids, target = certain("cpu", [[2, 0, 3]])
    with pytest.raises(ValueError, match=r"target_probs must have shape \[1, 4, 5\]"):
        sampling.chain_speculative_sampling(draft, ids, target[:, 1:])
    with pytest.raises(ValueError, match="maybe_output_accepted_token_num must have shape"):
        sampling.chain_speculative_sampling(draft, ids, target, torch.zeros(2).int())


def test_compiled(hardware):
    torch.compiler.reset()
    verify = torch.compile(sampling.chain_speculative_sampling, fullgraph=True, backend="aot_eager")
    assert verify(*certain(hardware, [[2, 4, 3]]))[0].tolist() == [[2, 0, -1, -1]]


def test_the_fallback(plain_torch):
    for is_certain in False, True:
        test_the_output_follows_the_target(plain_torch, 1000, is_certain)
    test_the_drafter_may_share_the_seed(plain_torch, 1000)
    test_refusals_padding_and_totals(plain_torch)
    test_no_drafts_and_no_rows(plain_torch)
    for case in test_bad_data_raises.pytestmark[0].args[1]:
        test_bad_data_raises(plain_torch, *case)
