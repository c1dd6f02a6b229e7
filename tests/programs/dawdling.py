"""For --preload: an unchanged script takes its time over each step, until the file `hurry` is there."""

import os
import time

from torch.optim.optimizer import register_optimizer_step_pre_hook

register_optimizer_step_pre_hook(lambda *_: None if os.path.exists("hurry") else time.sleep(0.25))
