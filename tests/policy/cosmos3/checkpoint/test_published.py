"""The loader against the configs and tensor shapes of the published checkpoints, with no weights in memory."""

import json
from dataclasses import replace

import pytest
import torch

from evenstep_policy.checkpoint.weights import INDEX_FILE, Header, check_tensors
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, schema
from evenstep_policy.cosmos3.checkpoint.config import read_model_config, vae_config
from evenstep_policy.cosmos3.checkpoint.synthetic import PUBLISHED, PUBLISHED_VAE
from evenstep_policy.cosmos3.model.signatures import signature
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.graphs import Shape
from evenstep_policy.json_files import read_json
from tests.support.cases import PUBLISHED_CONFIGS
from tests.support.modules import load_module

pytestmark = pytest.mark.skipif(not PUBLISHED_CONFIGS.exists(), reason="needs the published checkpoints' configs")


class MetaWeights:
    def __init__(self, headers):
        self.headers, self.unread = headers, set(headers)

    def read(self, name):
        self.unread.discard(name)
        return torch.empty(self.headers[name].shape, device="meta")


@pytest.fixture(scope="module", params=["edge", "nano"])
def published(request):
    from diffusers import AutoencoderKLWan

    family = request.param
    folder = PUBLISHED_CONFIGS / f"Cosmos3-{family.title()}-Policy-DROID"
    listed = json.loads((PUBLISHED_CONFIGS / f"{family}-tensor-shapes.json").read_text())
    with torch.device("meta"):  # the published VAE is this class, saved with this config
        vae = AutoencoderKLWan.from_config(read_json(folder / "vae/config.json")).state_dict()
    return Cosmos3Checkpoint(
        family,
        folder,
        read_model_config(folder / "transformer/config.json"),
        vae_config(read_json(folder / "vae/config.json"), folder),
        MetaWeights({name: Header(tuple(entry["shape"]), entry["dtype"]) for name, entry in listed.items()}),
        MetaWeights({name: Header(tuple(tensor.shape), "BF16") for name, tensor in vae.items()}),
        read_json(folder / "checkpoint.json").get("policy", {}),
    )


def test_every_tensor_is_accepted(published):
    headers = published.transformer.headers
    assert set(headers) == set(read_json(published.folder / "transformer" / INDEX_FILE)["weight_map"])
    check_tensors("transformer", headers, schema.transformer_shapes(published.config), schema.TRANSFORMER_UNREAD)
    check_tensors("vae", published.vae.headers, schema.encoder_shapes(published.vae_config), schema.VAE_UNREAD)


@pytest.mark.slow
def test_all_three_graphs_run_at_full_size_and_read_every_tensor_that_can_matter(published):
    config = published.config
    geometry = policy_geometry(config, resolve_settings(config.model_name, published.stored_settings, {}))
    assert (geometry.canvas_height, geometry.canvas_width) == (544, 736)
    assert geometry.tokens == (("video", 9 * 17 * 20), ("action", 33))

    for shape in (Shape("encode"), Shape("prefill", 1, 192), Shape("denoise", 2, 192)):
        inputs, outputs = signature(config, geometry, 256, torch.float32, shape)
        feed = {name: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for name, spec in inputs.items()}
        result = load_module(shape.graph, published, geometry, device="meta")(feed)
        assert {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in result.items()} == outputs

    # The last text layer hands over only keys and values, and one frame meets no temporal convolution.
    last = f"layers.{config.num_hidden_layers - 1}."
    idle = ("self_attn.to_q.", "self_attn.norm_q.", "self_attn.to_out.", "post_attention_layernorm.", "mlp.")
    idle = ("lm_head.", "norm.weight", *(last + name for name in idle))
    assert {name for name in published.transformer.unread if not name.startswith(idle)} == set()
    assert {name for name in published.vae.unread if not name.startswith(schema.VAE_UNREAD)} == {
        name for name in published.vae.headers if name.startswith("encoder.") and ".time_conv." in name
    }


def test_synthetic_checkpoints_have_the_published_dimensions(published):
    assert published.config.model_name == published.name
    assert PUBLISHED[published.name] == published.config
    assert replace(published.vae_config, latents_mean=(0.0,) * 48, latents_std=(1.0,) * 48) == PUBLISHED_VAE
