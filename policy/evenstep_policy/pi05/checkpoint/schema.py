"""π0.5's tensors: their names and shapes, and the dimensions, which no file states and so follow from the shapes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from evenstep_policy.checkpoint.weights import Header, Shapes
from evenstep_policy.errors import CheckpointError
from evenstep_policy.model.layers import TowerConfig

VISION, PROJECTOR = "paligemma.model.vision_tower", "paligemma.model.multi_modal_projector.linear"
LANGUAGE, EXPERT = "paligemma.model.language_model", "gemma_expert.model"
TABLE, TIED_TABLE = f"{LANGUAGE}.embed_tokens.weight", "paligemma.lm_head.weight"
VISION_HEADS, QUERY_HEADS, PATCH, EPS = 16, 8, 14, 1e-6  # Gemma's queries all share one KV head
GEMMA_NORMS = ("input_layernorm", "post_attention_layernorm")

_PREFIX = re.compile(r"^(base_model\.)?(model\.)*(paligemma_with_expert\.)?")
_UNREAD = (f"{LANGUAGE}.norm.", f"{EXPERT}.embed_tokens.", "gemma_expert.lm_head.", "state_proj.")


@dataclass(frozen=True)
class Stack(TowerConfig):
    """The sizes of one transformer."""

    num_hidden_layers: int
    width: int
    mlp_width: int
    head_dim: int
    hidden_act = "gelu"
    rms_norm_eps = EPS


@dataclass(frozen=True)
class Pi05Config:
    """The defaults are the published model's."""

    vision: Stack = Stack(27, 1152, 4304, 72)
    language: Stack = Stack(18, 2048, 16384, 256)
    expert: Stack = Stack(18, 1024, 4096, 256)
    vocabulary: int = 257152
    picture_tokens: int = 256
    action_dim: int = 32
    table: str = TABLE  # the tensor that embeds tokens
    periods: tuple[float, float] = (0.004, 4.0)  # the shortest and the longest of the time's sines

    @property
    def image_side(self) -> int:
        return math.isqrt(self.picture_tokens) * PATCH

    @property
    def adaptive_norms(self) -> list[str]:
        """The expert's, in the order in which it meets them."""
        layers = range(self.expert.num_hidden_layers)
        return [*(f"{EXPERT}.layers.{index}.{norm}" for index in layers for norm in GEMMA_NORMS), f"{EXPERT}.norm"]


def tensor_name(key: str) -> str | None:
    """Gives our name for a key of a model or an adapter, in any of its spellings. None if no policy reads it."""
    name = _PREFIX.sub("", key).replace("vision_tower.vision_model.", "vision_tower.")
    return None if name.startswith(_UNREAD) else name.replace("action_time_mlp_", "time_mlp_")


def config_of(origin: object, found: Mapping[str, Header]) -> Pi05Config:
    """Reads the dimensions from a few tensors. `check_tensors` then holds the others to them."""

    def matrix(name: str) -> tuple[int, ...]:
        if name not in found or len(found[name].shape) != 2:
            raise CheckpointError(f"{origin} is not a whole pi05 model: it has no matrix {name}")
        return found[name].shape

    def stack(layers: str, up: str, kv_heads: int) -> Stack:
        count = len({name.removeprefix(layers).partition(".")[0] for name in found if name.startswith(layers)})
        mlp_width, width = matrix(f"{layers}0.mlp.{up}.weight")
        return Stack(count, width, mlp_width, matrix(f"{layers}0.self_attn.k_proj.weight")[0] // kv_heads)

    language, expert = (stack(f"{tower}.layers.", "up_proj", 1) for tower in (LANGUAGE, EXPERT))
    if (language.num_hidden_layers, language.head_dim) != (expert.num_hidden_layers, expert.head_dim):
        raise CheckpointError(f"{origin}: the expert and the language model differ in their layers or their heads")
    table = TABLE if TABLE in found else TIED_TABLE
    vision = stack(f"{VISION}.encoder.layers.", "fc1", VISION_HEADS)
    tokens, action_dim = matrix(f"{VISION}.embeddings.position_embedding.weight")[0], matrix("action_in_proj.weight")[1]
    return Pi05Config(vision, language, expert, matrix(table)[0], tokens, action_dim, table)


def vision_shapes(config: Pi05Config) -> Shapes:
    width, inner = config.vision.width, config.vision.mlp_width
    layer: Shapes = {"layer_norm1": (width,), "layer_norm2": (width,)}
    layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    layer |= {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    modules = _repeated(f"{VISION}.encoder", config.vision, layer)
    modules[f"{VISION}.embeddings.patch_embedding"] = (width, 3, PATCH, PATCH)
    modules |= {f"{VISION}.post_layernorm": (width,), PROJECTOR: (config.language.width, width)}
    return _with_biases(modules) | {f"{VISION}.embeddings.position_embedding.weight": (config.picture_tokens, width)}


def language_shapes(config: Pi05Config) -> Shapes:
    width = config.language.width
    layer = _gemma_layer(config.language) | {f"{norm}.weight": (width,) for norm in GEMMA_NORMS}
    return _repeated(LANGUAGE, config.language, layer) | {config.table: (config.vocabulary, width)}


def expert_shapes(config: Pi05Config) -> Shapes:
    width = config.expert.width
    modules: Shapes = {f"{norm}.dense": (3 * width, width) for norm in config.adaptive_norms}
    modules |= {"time_mlp_in": (width, width), "time_mlp_out": (width, width)}
    modules |= {"action_in_proj": (width, config.action_dim), "action_out_proj": (config.action_dim, width)}
    return _repeated(EXPERT, config.expert, _gemma_layer(config.expert)) | _with_biases(modules)


def all_shapes(config: Pi05Config) -> Shapes:
    return vision_shapes(config) | language_shapes(config) | expert_shapes(config)


def _gemma_layer(stack: Stack) -> Shapes:
    width, inner, head = stack.width, stack.mlp_width, stack.head_dim
    queries = QUERY_HEADS * head
    attention = {"q": (queries, width), "k": (head, width), "v": (head, width), "o": (width, queries)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    parts = {"self_attn": attention, "mlp": mlp}
    return {f"{part}.{name}_proj.weight": shape for part, shapes in parts.items() for name, shape in shapes.items()}


def _repeated(tower: str, stack: Stack, layer: Shapes) -> Shapes:
    return {f"{tower}.layers.{index}.{name}": layer[name] for index in range(stack.num_hidden_layers) for name in layer}


def _with_biases(modules: Shapes) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}
