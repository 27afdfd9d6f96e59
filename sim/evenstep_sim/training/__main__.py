"""Trains the demo policy and writes it as a checkpoint. One seed gives one result on one kind of processor."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from evenstep_policy.cosmos3.tokenizer import ChatTokenizer
from evenstep_sim.training.design import MODEL
from evenstep_sim.training.encoder import train_encoder
from evenstep_sim.training.expert import collect
from evenstep_sim.training.export import write_checkpoint
from evenstep_sim.training.text import write_tokenizer
from evenstep_sim.training.transformer import train_transformer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m evenstep_sim.training", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it; must be new or empty")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pictures", type=int, default=20_000)
    parser.add_argument("--encoder-steps", type=int, default=2000)
    parser.add_argument("--transformer-steps", type=int, default=6000)
    options = parser.parse_args()
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is not an empty folder")
    if min(options.pictures, options.encoder_steps, options.transformer_steps, options.seed + 1) < 1:
        parser.error("the counts must be positive, and the seed 0 or more")

    torch.set_num_threads(1)  # a second gains little on a model this small, and changes the rounding
    torch.manual_seed(options.seed)
    # A second word in the seed keeps these scenes apart from those of `ReachEnv.reset(seed=...)`.
    random, started = np.random.default_rng([options.seed, 1]), time.monotonic()
    write_tokenizer(options.folder / "text_tokenizer", random)
    tokenizer = ChatTokenizer(options.folder / "text_tokenizer", MODEL.vocab_size)
    examples = collect(options.pictures, random)
    encoder, vae_config, latents = train_encoder(examples.canvases, options.encoder_steps)
    towers = train_transformer(latents, examples.rows, tokenizer, options.transformer_steps, random)
    write_checkpoint(options.folder, towers, encoder, vae_config)
    print(f"wrote {options.folder} in {(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
