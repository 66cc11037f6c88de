"""Trains a tiny Llama for 20 steps with Hugging Face's Trainer, on a CPU, so that there is a checkpoint to try.

    python examples/tiny_run.py FOLDER

FOLDER gets checkpoint-10, checkpoint-20, and the training data as tokens.pt.
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, logging


def main(folder: Path) -> None:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    # Each sample counts up from a random token, which is something that the model can learn.
    tokens = (torch.randint(64, (200, 1)) + torch.arange(8)) % 64
    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    arguments = TrainingArguments(
        str(folder),
        learning_rate=0.01,
        lr_scheduler_type="cosine",
        warmup_steps=4,
        max_steps=20,
        per_device_train_batch_size=8,
        weight_decay=0.1,
        save_steps=10,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    torch.save(tokens, folder / "tokens.pt")
    print(f"Saved {folder / 'checkpoint-10'} and {folder / 'checkpoint-20'}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
