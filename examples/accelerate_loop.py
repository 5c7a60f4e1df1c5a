"""Train with accelerate on two CPU processes. The Loader gives each rank its own share of every epoch.

demoreel demo my_demo && torchrun --nproc-per-node 2 examples/accelerate_loop.py my_demo
"""

import sys

import torch
from accelerate import Accelerator

import demoreel as dr

CHUNK = 8


def main(path):
    accelerator = Accelerator(cpu=True)  # without `cpu`, each process takes a GPU
    data = dr.open(path, split="train")
    windows = {"state": dr.Window("obs/joint_pos"), "action": dr.Window("actions", offsets=range(CHUNK))}
    # The Loader finds its own rank and delivers to the device, so it does not go through `prepare`.
    loader = dr.Loader(dr.Samples(data, windows), batch_size=32, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)  # `load_state` then resumes at the next batch

    net = torch.nn.Linear(*data.fields["obs/joint_pos"].shape, CHUNK * data.fields["actions"].shape[0])
    net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters(), lr=1e-2))
    for epoch in range(2):
        losses = []
        for batch in loader:
            predicted = net(batch["state"]).view_as(batch["action"])
            loss = (predicted - batch["action"])[~batch["action_is_pad"]].square().mean()
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.detach())
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(torch.stack(losses).mean(), 'mean'):.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
