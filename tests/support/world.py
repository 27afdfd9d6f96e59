"""Tiny checkpoints for the world model, diffusers' pipelines on them, and drawn media."""

import io
import json
import shutil

import numpy as np
import torch
from PIL import Image

from tests.support.cases import CONFORMANCE, TINY_NANO

WIDTH, HEIGHT, FRAMES = 80, 48, 9  # the latent is 5x3, so that both sides are padded to whole patches
SIZE = {"width": WIDTH, "height": HEIGHT, "frames": FRAMES}
SMALL_POLICY = ["--resolution", "128x96", "--image-height", 96, "--image-width", 128]
T_LIST = [1.0, 0.9375, 0.8333, 0.625]


def clip(frames=FRAMES, start=0, width=WIDTH, height=HEIGHT):
    """A pan across a drawn image."""
    image = np.array(Image.open(CONFORMANCE / "images/scene.png").convert("RGB").resize((width + 200, height + 30)))
    return np.stack([image[20 : 20 + height, start + 3 * index :][:, :width] for index in range(frames)])


def encoded(frames, container="mov", codec="png", pixels="rgb24", rotation=0):
    import av

    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 15, {"x264-params": "cpu-independent=1"})  # or its bytes vary with AVX-512
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24") for each in frames), None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def pil(frames):
    return [Image.fromarray(frame) for frame in frames]


def _rewrite_transformer(folder, **changes):
    from diffusers import Cosmos3OmniTransformer

    shutil.copytree(TINY_NANO, folder, ignore=shutil.ignore_patterns("transformer"))
    original = Cosmos3OmniTransformer.from_pretrained(TINY_NANO / "transformer", torch_dtype=torch.float32)
    torch.manual_seed(0)
    model = Cosmos3OmniTransformer.from_config(original.config, **changes)
    model.load_state_dict(original.state_dict(), strict=False)
    if changes.get("sound_gen"):
        torch.nn.init.normal_(model.audio_modality_embed)
    model.save_pretrained(folder / "transformer")
    return folder


def write_sound_checkpoint(folder):
    from diffusers import Cosmos3AVAEAudioTokenizer

    _rewrite_transformer(folder, sound_gen=True, sound_dim=16)
    codec = Cosmos3AVAEAudioTokenizer(vocoder_input_dim=16, dec_dim=2, encoder_enabled=False)
    codec.save_pretrained(folder / "sound_tokenizer")
    return folder


def write_distilled_checkpoint(folder):
    from diffusers import FlowMatchEulerDiscreteScheduler

    _rewrite_transformer(folder, action_gen=False)
    FlowMatchEulerDiscreteScheduler(stochastic_sampling=True).save_pretrained(folder / "scheduler")
    path = folder / "scheduler/scheduler_config.json"
    sampler = {"fixed_step_sampler_config": {"sample_type": "sde", "t_list": T_LIST}}
    path.write_text(json.dumps(json.loads(path.read_text()) | sampler))
    return folder


class Oracle:
    """diffusers, with its defaults switched to those of NVIDIA's servers."""

    def __init__(self, folder):
        import diffusers
        from transformers import AutoTokenizer

        classes = {"transformer": diffusers.Cosmos3OmniTransformer, "vae": diffusers.AutoencoderKLWan}
        if (folder / "sound_tokenizer").exists():
            classes["sound_tokenizer"] = diffusers.Cosmos3AVAEAudioTokenizer
        self.parts = {
            name: kind.from_pretrained(folder / name, torch_dtype=torch.float32) for name, kind in classes.items()
        }
        self.parts["text_tokenizer"] = AutoTokenizer.from_pretrained(folder / "text_tokenizer")
        self._folder = folder

    def pipeline(self, prompt, seed, shift, after_step=None, **arguments):
        """(latents, uint8 frames, diffusers' output)"""
        from diffusers import Cosmos3OmniPipeline

        pipeline = Cosmos3OmniPipeline(
            **self.parts, scheduler=_unipc(shift), enable_safety_checker=False, use_native_flow_schedule=True
        )
        pipeline.set_progress_bar_config(disable=True)
        plain = dict.fromkeys(("use_system_prompt", "add_resolution_template", "add_duration_template"), False)
        return self._run(pipeline, prompt, seed, plain | {"callback_on_step_end": after_step} | arguments, "video")

    def transfer(self, prompt, seed, **arguments):
        from diffusers.modular_pipelines.cosmos.modular_blocks_cosmos3 import Cosmos3OmniBlocks

        scheduler = _unipc(10)
        usual = scheduler.set_timesteps  # its transfer has no switch for the native schedule
        scheduler.set_timesteps = lambda steps, device: usual(steps, device, np.linspace(0.999, 0, steps + 1)[:-1])
        return self._run(self._modular(Cosmos3OmniBlocks(), scheduler), prompt, seed, arguments, "videos")

    def distilled(self, prompt, seed, **arguments):
        from diffusers import FlowMatchEulerDiscreteScheduler
        from diffusers.modular_pipelines.cosmos.modular_blocks_cosmos3_distilled import Cosmos3DistilledBlocks

        scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(self._folder / "scheduler")
        pipeline = self._modular(Cosmos3DistilledBlocks(), scheduler, distilled_sigmas=T_LIST)
        plain = dict.fromkeys(("use_system_prompt", "add_resolution_template", "add_duration_template"), False)
        return self._run(pipeline, prompt, seed, plain | arguments, "videos")

    def _modular(self, blocks, scheduler, **config):
        pipeline = blocks.init_pipeline()
        pipeline.update_components(**self.parts, scheduler=scheduler, **config)
        pipeline.disable_safety_checker()
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _run(self, pipeline, prompt, seed, arguments, output_name):
        vae, decoded = self.parts["vae"], []
        vae.decode = lambda z: decoded.append(z[0]) or type(vae).decode(vae, z)
        generator = seed if isinstance(seed, torch.Generator) else torch.Generator().manual_seed(seed)
        output = pipeline(prompt=prompt, generator=generator, output_type="np", **arguments)
        mean, std = (
            torch.tensor(each)[:, None, None, None] for each in (vae.config.latents_mean, vae.config.latents_std)
        )
        frames = output.video if output_name == "video" else output.get(output_name)
        return ((torch.cat(decoded, 1) - mean) / std).numpy(), np.rint(frames * 255).astype(np.uint8), output


def _unipc(shift):
    from diffusers import UniPCMultistepScheduler

    return UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)


class Guardrail:
    """Refuses two words, and every single image; blacks out the top row of a video."""

    def allows_prompt(self, prompt):
        if prompt == "crash":
            raise RuntimeError("in /secret/place")
        return "forbidden" not in prompt and "défendu" not in prompt

    def filter_frames(self, frames):
        frames[:, 0] = 0
        return frames if len(frames) > 1 else None
