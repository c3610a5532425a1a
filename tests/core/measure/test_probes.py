import torch

from maskwork.core.measure import probes


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    return 4 * torch.eye(3, 10)[labels] + torch.randn(count, 10, generator=generator), labels


def test_both_probes_separate_blobs_and_not_noise():
    (train, labels), (queries, truth) = blobs(150, 0), blobs(300, 1)
    for predict in (probes.knn_predict, probes.linear_predict):
        assert probes.accuracy(predict(train, labels, queries), truth) > 0.95
        assert probes.accuracy(predict(train[:, 3:], labels, queries[:, 3:]), truth) < 0.45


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
