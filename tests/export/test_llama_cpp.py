"""The real llama.cpp, on a GGUF model written from the same weights."""

import os
import shutil
import sys

import gguf
import pytest
import torch

from corrsteer.export.gguf import filter_exportable_vectors, write_control_vector
from corrsteer.models.sites import Site
from tests.packs import make_pack
from tests.servers import find_free_port, run_server
from tests.tiny_models import (
    LAYER_COUNT,
    WORDS,
    build_random_arm,
    build_tiny_model,
    register_reference_hooks,
)

SERVER = shutil.which("llama-server", path=f"{sys.prefix}/llama/bin:{os.environ['PATH']}")
PROMPT = [1, 30, 31, 32, 33]


def write_model(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(LAYER_COUNT)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYER_COUNT)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def query_llama_server(*arguments):
    port = find_free_port()
    address = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--offline", "--no-warmup"]
    float32_options = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with run_server([SERVER, *address, *float32_options, *arguments], port) as client:
        request = {"prompt": PROMPT, "n_predict": 1, "n_probs": len(WORDS), "temperature": 0}
        response = client.post("/completion", json=request).json()
    tokens = sorted(response["completion_probabilities"][0]["top_logprobs"], key=lambda t: t["id"])
    return torch.tensor([token["logprob"] for token in tokens])


@pytest.mark.skipif(SERVER is None, reason="llama-server is not installed")
@torch.no_grad()
def test_llama_cpp_log_probabilities_match_the_reference_hooks(tmp_path):
    model, sites = build_tiny_model(), [Site(0), Site(1), Site(2, "resid_pre"), Site(2)]
    pack = make_pack(tmp_path, build_random_arm(sites), scale=0.5)
    arm = filter_exportable_vectors(pack.scaled_vectors())
    assert set(arm) == set(sites[1:])
    write_model(model, tmp_path / "model.gguf")
    write_control_vector(tmp_path / "pack.gguf", pack.manifest, arm)

    def compute_reference(arm, **options):
        with register_reference_hooks(model, arm, **options):
            return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(dim=0)

    unsteered = query_llama_server("--model", tmp_path / "model.gguf")
    steered = query_llama_server(
        "--model", tmp_path / "model.gguf", "--control-vector", tmp_path / "pack.gguf"
    )
    torch.testing.assert_close(unsteered, compute_reference({}), atol=0.01, rtol=0)
    torch.testing.assert_close(
        steered, compute_reference(arm, positions=slice(None)), atol=0.01, rtol=0
    )
    assert (steered - unsteered).abs().max() > 1 and (
        steered - compute_reference(arm)
    ).abs().max() > 0.1
