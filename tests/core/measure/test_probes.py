import pytest
import torch

import maskwork
from maskwork.core.measure import probes
from maskwork.core.measure.attentive import Tokens, attentive_predict


def accuracy(predicted, labels):
    return float((predicted == labels).float().mean())


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    return 4 * torch.eye(3, 10)[labels] + torch.randn(count, 10, generator=generator), labels


def test_both_probes_separate_blobs_and_not_noise():
    (train, labels), (queries, truth) = blobs(150, 0), blobs(300, 1)
    for predict in (probes.knn_predict, probes.linear_predict):
        assert accuracy(predict(train, labels, queries), truth) > 0.95
        assert accuracy(predict(train[:, 3:], labels, queries[:, 3:]), truth) < 0.45


def test_the_linear_probe_does_not_care_about_scale_or_constant_features():
    (train, labels), (queries, _) = blobs(150, 0), blobs(50, 1)
    scale = torch.logspace(-2, 2, 10)
    odd = [torch.cat([x * scale + 7, torch.ones(len(x), 1)], 1) for x in (train, queries)]
    assert torch.equal(probes.linear_predict(odd[0], labels, odd[1]), probes.linear_predict(train, labels, queries))


def test_collapse_is_constant_or_one_dimensional_features():
    noise = torch.randn(500, 16, generator=torch.Generator().manual_seed(0))
    healthy = probes.feature_health(noise + 3)
    assert 15 < healthy["effective_rank"] <= 16 and not healthy["collapsed"]
    for features in (torch.ones(500, 16), torch.zeros(500, 16), 1 + 1e-5 * noise, noise[:, :1] * noise[0]):
        assert probes.feature_health(features)["collapsed"]


def test_the_linear_probe_is_the_same_in_parts(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(400, 6, generator=generator)
    labels = (features[:, :4] + torch.randn(400, 4, generator=generator)).argmax(1)
    whole = probes.linear_predict(features[:300], labels[:300], features[300:])
    monkeypatch.setattr(probes, "_SCORES_AT_ONCE", 4 * 70)
    assert accuracy(probes.linear_predict(features[:300], labels[:300], features[300:]), whole) >= 0.99


def test_the_attentive_probe_finds_the_one_token_that_matters():
    generator = torch.Generator().manual_seed(0)
    tokens, labels = torch.randn(900, 40, 16, generator=generator), torch.arange(900) % 3
    place = torch.arange(900), torch.randint(40, (900,), generator=generator)
    tokens[(*place, 0)] += 8
    tokens[(*place, 1 + labels)] += 4
    train, held = (Tokens(part.half().__getitem__, len(part)) for part in tokens.split(700))
    attentive = accuracy(attentive_predict(train, labels[:700], held, "cpu"), labels[700:])
    means = tokens.mean(1)
    assert (
        attentive > 0.85
        and accuracy(probes.linear_predict(means[:700], labels[:700], means[700:]), labels[700:]) < 0.65
    )


@pytest.mark.parametrize("kind", ["mae", "vjepa"])
def test_the_attentive_probe_leaves_the_other_figures(kind, plain_run):
    given = {"generated_data": True, "generated_length": 20, "num_clips": 2}
    plain, both = (maskwork.probe(plain_run(kind), pool=pool, **given) for pool in ("mean", "attentive"))
    keys = ("knn_top1", "linear_top1", "count", "effective_rank")
    assert 0 < both["attentive_top1"] <= 1 and [both[key] for key in keys] == pytest.approx(
        [plain[key] for key in keys], abs=0.02
    )
