"""A synthetic model in which one known feature decides whether the answer is right.

A prompt is `<filler> <cue> <signal>`. The cue names a colour, and attention carries it to the last
position. There the model says that colour if the planted direction is present, and "dark" if not.
Only the signal w0 carries the direction. It correlates with success, and adding it
fixes the other examples.
"""

import csv
import itertools
import random

import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata

from corrsteer.models.sites import Site
from tests.tiny_models import (
    HIDDEN_SIZE,
    LABELS,
    LAYER_COUNT,
    WORDS,
    build_tiny_model,
    build_tiny_tokenizer,
)

PLANTED, BIAS, CUES, COPIED = 5, 0, slice(10, 13), slice(13, 16)
CUE_WORDS = dict(zip(LABELS, ["w1", "w2", "w3"], strict=True))
SIGNALS = ["w0", "w4", "w5"]
# These carry the opposite direction: scale 1.5 fixes the first, and only scale 2 the second.
HARD_SIGNALS = {"w6": -0.7, "w7": -1.2}
FILLERS = [f"w{number}" for number in range(20, 52)]


@torch.no_grad()
def build_synthetic_model():
    model = build_tiny_model()
    model.generation_config.eos_token_id = 2
    for name, weight in model.named_parameters():
        weight.fill_(1 if "norm" in name else 0)
    embeddings = model.model.embed_tokens.weight
    embeddings[:, BIAS] = 1
    embeddings[:, 16:] = 0.05 * torch.randn(
        len(WORDS), 16, generator=torch.Generator().manual_seed(0)
    )
    embeddings[[WORDS.index(signal) for signal in (*SIGNALS, *HARD_SIGNALS)], 16:] = 0
    for signal, magnitude in {"w0": 1, **HARD_SIGNALS}.items():
        embeddings[WORDS.index(signal), PLANTED] = magnitude
    embeddings[[WORDS.index(word) for word in CUE_WORDS.values()], CUES] = torch.eye(3)
    attention = model.model.layers[0].self_attn  # Zero queries and keys: it averages the prompt.
    attention.v_proj.weight[:3, CUES] = torch.eye(3)
    attention.o_proj.weight[COPIED, :3] = 0.3 * torch.eye(3)
    # It carries the fillers' noise too, so that there are other features to choose among.
    attention.v_proj.weight[3:8, 16:21] = attention.o_proj.weight[21:26, 3:8] = torch.eye(5)
    head, colours = model.lm_head.weight, [WORDS.index(label) for label in LABELS]
    head[colours, COPIED] = torch.eye(3)
    head[colours, PLANTED] = 1
    head[WORDS.index("dark"), BIAS] = 0.8
    return model


@torch.no_grad()
def build_axis_sae(site, width=HIDDEN_SIZE, **config):
    """Feature i is the positive part of dimension i, and feature width + i its negative part."""
    metadata = SAEMetadata(hook_name=str(site), **config.pop("metadata", {}))
    sae = StandardSAE(StandardSAEConfig(d_in=width, d_sae=2 * width, metadata=metadata, **config))
    sae.W_dec.copy_(torch.cat([torch.eye(width), -torch.eye(width)]))
    sae.W_enc.copy_(sae.W_dec.T)
    return sae.requires_grad_(False)


def build_synthetic_rows(count, signals=SIGNALS):
    """The first rows are the same whatever the count."""
    combinations = list(itertools.product(FILLERS, FILLERS, LABELS, signals))
    random.Random(0).shuffle(combinations)
    return [
        (f"{a} {b} {CUE_WORDS[label]} {signal}", label)
        for a, b, label, signal in combinations[:count]
    ]


def write_rows(path, rows, header=("text", "colour")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def save_synthetic_model(directory):
    build_synthetic_model().save_pretrained(directory / "model")
    build_tiny_tokenizer().save_pretrained(directory / "model")
    for layer in range(LAYER_COUNT):
        build_axis_sae(Site(layer)).save_model(directory / "saes" / str(layer))
    return directory
