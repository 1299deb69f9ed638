from types import SimpleNamespace

from oodbench.diffusion.sampling import Translator
from oodbench.reports import Report
from oodbench.training.models import Classifier
from tests.helpers import TINY_DDPM, run_here, tiny_sweep


def test_the_cost_per_image_is_that_of_the_work_even_where_another_row_did_it(images, tmp_path, monkeypatch):
    time = SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def charged(self, batch, *rest):
            time.now += seconds * len(batch)
            return function(self, batch, *rest)

        return charged

    monkeypatch.setattr(Classifier, "__call__", taking(1, Classifier.__call__))
    monkeypatch.setattr(Translator, "transfer", taking(20, Translator.transfer))
    for module in ("transferring", "cached_translators"):
        monkeypatch.setattr(f"oodbench.dsi.{module}.clock", lambda: time.now)
    shared = {"denoiser": TINY_DDPM, "start_times": [0.2], "sampler": {"steps": 2}}
    variants = {"always": shared | {"threshold": 1.0}, "never": shared | {"threshold": 0.0}}
    run_here(tiny_sweep(images, tmp_path, test_envs=["c"], algorithms=["ERM", "CORAL"], dsi=variants))

    (table,) = (table for table in Report(tmp_path, ["validation"]).tables() if "post-hoc" in table.title)
    costs = table.frame()[["ms per image", "Model alone, ms"]].values.tolist()
    # One pass, and for each of the two sources a transfer and another pass.
    assert costs == [["43,000", "1,000"], ["1,000", "1,000"]] * 2
