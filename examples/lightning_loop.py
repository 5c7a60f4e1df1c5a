"""Train with Lightning on two CPU processes. The Loader gives each rank its own share of every epoch.

demoreel demo my_demo && python examples/lightning_loop.py my_demo
"""

import sys

import lightning
import torch

import demoreel as dr

CHUNK = 8


class Policy(lightning.LightningModule):
    def __init__(self, state_size, action_size):
        super().__init__()
        self.net = torch.nn.Linear(state_size, CHUNK * action_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def training_step(self, batch):
        predicted = self.net(batch["state"]).view_as(batch["action"])
        loss = (predicted - batch["action"])[~batch["action_is_pad"]].square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(predicted))
        return loss

    def on_train_epoch_end(self):
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.4f}")


def main(path):
    data = dr.open(path, split="train")
    windows = {"state": dr.Window("obs/joint_pos"), "action": dr.Window("actions", offsets=range(CHUNK))}
    # No sampler is needed: the Loader finds its rank as each epoch starts. Lightning moves the tensors to its device.
    loader = dr.Loader(dr.Samples(data, windows), batch_size=32, device="cpu")
    policy = Policy(*data.fields["obs/joint_pos"].shape, *data.fields["actions"].shape)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet).fit(policy, loader)


if __name__ == "__main__":
    main(sys.argv[1])
