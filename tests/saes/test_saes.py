import numpy as np
import pytest
import torch
from sae_lens import JumpReLUSAE, TopKSAE, TopKSAEConfig
from sae_lens.loading import pretrained_sae_loaders

from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae, load_configured_saes, load_sae
from corrsteer.saes.memory import GIB, check_training_memory, estimate_memory_bytes
from corrsteer.saes.metrics import check_sae_metrics, compute_sae_metrics
from corrsteer.saes.pretrained import find_release, get_neuronpedia_id, list_sae_series
from corrsteer.saes.settings import SaeSettings, TrainingSettings
from corrsteer.saes.training import train_sae
from tests.synthetic_model import build_axis_sae
from tests.tiny_models import HIDDEN_SIZE, LAYER_COUNT

CPU = torch.device("cpu")
TINY_IDENTITY = ModelIdentity("tiny", None, "", "llama", LAYER_COUNT, HIDDEN_SIZE)


def load_from_directory(directory, **settings):
    return dict(
        load_configured_saes(
            SaeSettings(folder=str(directory), **settings), TINY_IDENTITY, directory, CPU
        )
    )


@pytest.mark.parametrize(
    ("model", "release", "series"),
    [
        (
            "google/gemma-2-2b-it",
            "gemma-scope-2b-pt-res-canonical",
            "layer_{layer}/width_16k/canonical",
        ),
        ("meta-llama/Llama-3.1-8B", "llama_scope_lxr_8x", "l{layer}r_8x"),
        ("google/gemma-3-1b-it", "gemma-scope-2-1b-it-res-all", "layer_{layer}_width_16k_l0_big"),
        ("openai-community/gpt2", "gpt2-small-res-jb", "blocks.{layer}.hook_resid_pre"),
    ],
)
def test_find_release_returns_the_residual_stream_release(model, release, series):
    assert (find_release(model), list_sae_series(release)[0]) == (release, series)


def test_find_release_returns_none_for_an_unlisted_model():
    assert find_release("HuggingFaceTB/SmolLM2-135M-Instruct") is None


def test_unknown_release_error_suggests_similar_names():
    with pytest.raises(InputError, match=r"similar: .*llama_scope_lxr_8x"):
        list_sae_series("llama-scope-lxr-8x")


def test_a_published_release_loads_through_sae_lens(tmp_path, monkeypatch):
    # Only the download is mocked, with random weights in Gemma Scope's file layout.
    generator, hidden_size = np.random.default_rng(0), 2304
    shapes = {
        "W_enc": (hidden_size, 16384),
        "W_dec": (16384, hidden_size),
        "b_enc": 16384,
        "b_dec": hidden_size,
        "threshold": 16384,
    }
    weights = {name: generator.random(shape, np.float32) for name, shape in shapes.items()}
    np.savez(tmp_path / "params.npz", **weights)
    monkeypatch.setattr(
        pretrained_sae_loaders, "hf_hub_download", lambda **_: tmp_path / "params.npz"
    )
    gemma = ModelIdentity("google/gemma-2-2b-it", "main", "", "gemma2", 26, hidden_size)

    saes = load_configured_saes(
        SaeSettings(release="gemma-scope-2b-pt-res-canonical", layers=[12]), gemma, tmp_path, CPU
    )

    ((site, sae),) = saes
    assert site == Site(12, "resid_post")
    assert isinstance(sae.sae, JumpReLUSAE)
    np.testing.assert_allclose(sae.compute_directions([7]), weights["W_dec"][[7]], atol=1e-6)
    assert get_neuronpedia_id(sae.release, sae.location) == "gemma-2-2b/12-gemmascope-res-16k"


def test_directions_include_decoder_rescaling_and_exclude_the_bias():
    sae = TopKSAE(
        TopKSAEConfig(d_in=HIDDEN_SIZE, d_sae=64, k=4, rescale_acts_by_decoder_norm=True)
    ).requires_grad_(False)
    sae.b_dec += 100
    expected = torch.nn.functional.normalize(sae.W_dec[[3, 9]], dim=1)
    torch.testing.assert_close(SiteSae(sae).compute_directions([3, 9]), expected)


def test_site_defaults_to_the_training_hook_unless_point_is_set(tmp_path):
    build_axis_sae(Site(1, "resid_pre")).save_model(tmp_path / "a")
    build_axis_sae("model.layers.2").save_model(tmp_path / "b")
    assert list(load_from_directory(tmp_path)) == [Site(1, "resid_pre"), Site(2, "resid_post")]
    assert list(load_from_directory(tmp_path, point="resid_pre", layers=[2])) == [
        Site(2, "resid_pre")
    ]


def test_inputs_are_centered_for_an_sae_trained_on_centered_residuals():
    options = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    with pytest.warns(UserWarning):
        sae = SiteSae(build_axis_sae(Site(0), metadata=options))
    hidden_states = torch.randn(4, HIDDEN_SIZE)
    torch.testing.assert_close(sae.encode(hidden_states + 5), sae.encode(hidden_states))


@pytest.mark.parametrize(
    ("site", "config", "message"),
    [
        (Site(0), {"width": 16}, "has d_in=16"),
        (Site(7), {}, "at layer 7"),
        ("blocks.0.hook_mlp_out", {}, "not a site in the residual stream"),
        (Site(0), {"normalize_activations": "layer_norm"}, "no fixed vectors"),
    ],
)
def test_incompatible_sae_is_rejected(tmp_path, site, config, message):
    build_axis_sae(site, **config).save_model(tmp_path)
    with pytest.raises(InputError, match=message):
        load_from_directory(tmp_path)


def test_metrics_match_numpy_and_low_explained_variance_is_rejected():
    sae = build_axis_sae(Site(0))
    sae.W_enc[:, HIDDEN_SIZE:] = 0  # The SAE now reconstructs only positive components.
    hidden_states, held_out = torch.randn(3000, HIDDEN_SIZE), torch.arange(3000) % 3 == 0
    metrics = compute_sae_metrics(SiteSae(sae), hidden_states, held_out)

    held_out_states = hidden_states[held_out].numpy()
    explained = (
        1
        - np.square(np.minimum(held_out_states, 0)).sum()
        / np.square(held_out_states - held_out_states.mean(axis=0)).sum()
    )
    assert metrics == pytest.approx(
        (explained, 0.5, (hidden_states > 0).sum().item() / 3000), abs=1e-4
    )
    check_sae_metrics({Site(0): metrics}, 0.2, is_trained_locally=False)
    with pytest.raises(InputError, match=r"do not fit this model.*layer 0: 0\.[45]"):
        check_sae_metrics({Site(0): metrics}, 0.6, is_trained_locally=False)


def test_training_is_deterministic_and_explains_held_out_variance(tmp_path):
    torch.manual_seed(0)
    hidden_states = 50 + (torch.rand(3000, 40) < 0.05).float() @ torch.randn(40, HIDDEN_SIZE)
    held_out = torch.arange(3000) >= 2500
    hashes = []
    for name in "ab":
        settings = TrainingSettings(active=8, steps=200)
        train_sae(
            hidden_states[:2500], torch.arange(2500) < 300, Site(1), settings, 0, tmp_path / name
        )
        sae = load_sae("", name, tmp_path, CPU)
        hashes.append(sae.compute_hash())
    assert hashes[0] == hashes[1]
    assert compute_sae_metrics(sae, hidden_states, held_out).variance_explained > 0.8


def test_training_that_exceeds_device_memory_is_rejected():
    large = ModelIdentity("large", None, "", "llama", 80, 8192)
    with pytest.raises(InputError, match=r"needs about \d{3}\.\d GiB, and the cuda has 80.0 GiB"):
        check_training_memory(
            estimate_memory_bytes(large, 70 * 10**9, SaeSettings(), 2), 80 * GIB, "cuda"
        )
