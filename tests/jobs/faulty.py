"""A plug-in whose runs fail on demand, while a file named after the fault lies in $FAULTS."""

import os
import signal
import time
from pathlib import Path

from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.erm import ERM
from oodbench.hparams import Hparam


@ALGORITHMS.register
class Faulty(ERM):
    space = {"fault": Hparam("none")}

    def objective(self, batch):
        fault = self.hparams["fault"]
        loss, _ = super().objective(batch)
        switch = Path(os.environ["FAULTS"], fault)
        if self.step == 4 and switch.exists():
            if fault == "raises":
                raise RuntimeError("the plug-in gave up")
            if fault == "memory":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "nan":
                loss = loss * float("nan")
        if self.step >= 4 and fault == "slow" and switch.exists():
            switch.with_name("reached").write_text(str(os.getpid()))
            time.sleep(0.3)
        return loss, {"loss": loss}
