"""Fine-tune a small model, so that killing it at any moment changes nothing in the result.

    python examples/finetune.py gs://bucket/run

Run it again and it goes on from the last checkpoint. It needs torch and transformers. Without a
bucket, give it a local directory, or start `modfs gcs-server`. Each step saved is about 270 MB.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from modfs import checkpoint

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 4

# Written by a language model, and model-labelled: 1 for good news about a job, 0 for bad.
SENTENCES = {
    "The run finished overnight without a single error.": 1,
    "Validation loss is the lowest that we have seen.": 1,
    "The restart picked up exactly where it left off.": 1,
    "Saving is so quick that nobody notices it.": 1,
    "Every test passed on the first try.": 1,
    "The new cluster doubled our throughput.": 1,
    "All the replicas agree on the result.": 1,
    "The model shipped a week early.": 1,
    "The job crashed and we lost three days of work.": 0,
    "The loss blew up after the first hour.": 0,
    "Half of the weights turned out to be corrupt.": 0,
    "The disk filled up in the middle of the night.": 0,
    "Nobody can reproduce last week's numbers.": 0,
    "Two workers hung and the rest timed out.": 0,
    "The upload failed for the fifth time.": 0,
    "Accuracy got worse with every epoch.": 0,
}


def finetune(uri: str, model_name: str, steps: int, save_every: int) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    inputs = tokenizer(list(SENTENCES), padding=True, return_tensors="pt")
    inputs["labels"] = torch.tensor(list(SENTENCES.values()))
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=2)
    model.train()  # Turns dropout on.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    order = torch.arange(len(SENTENCES))

    # All that the next step depends on. The generator drives both dropout and shuffling.
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "random": torch.default_generator,
        "order": order,
    }

    with checkpoint.Manager(uri, keep_last=2) as manager:
        done, _ = manager.load_latest(into=state) or (0, state)
        print(f"Resuming after step {done}" if done else "Starting afresh", flush=True)
        for step in range(done + 1, steps + 1):
            position = (step - 1) * BATCH_SIZE % len(order)
            if position == 0:
                order.copy_(torch.randperm(len(order)))
            rows = order[position : position + BATCH_SIZE]

            loss = model(**{name: values[rows] for name, values in inputs.items()}).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

            if step % save_every == 0 or step == steps:
                manager.save_async(step, state)
            print(f"step {step}: loss {loss.item():.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("uri", help="where the checkpoints go")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.save_every) < 1:
        parser.error("--steps and --save-every must be 1 or more")
    finetune(arguments.uri, arguments.model, arguments.steps, arguments.save_every)


if __name__ == "__main__":
    main()
