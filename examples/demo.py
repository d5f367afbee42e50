"""Meta-train on ten occupations of the Adult census, test on unseen ones, and give one of those its own model."""

import logging
import warnings

from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule

# Lightning's notices list absent hardware and other products.
logging.disable(logging.INFO)
# Lightning trips a deprecation inside torch at every loader.
warnings.filterwarnings("ignore", message=".*LeafSpec")
seed_everything(0)
print("Training. The first run also compiles the training step, which takes about a minute.")

# At each held-out task, 20 rows have labels, half of the others may be used without, and the rest are scored.
data = EpisodicDataModule("adult-occupation", test_tasks=["Sales", "Tech-support"])
model = DecisionPDFM(max_gap=0.02)
# A network this small is quick on the CPU. The plugin keeps Lightning from joining a cluster's job.
trainer = Trainer(
    max_steps=1000,
    accelerator="cpu",
    plugins=[LightningEnvironment()],
    enable_model_summary=False,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, data)
(tested,) = trainer.test(model, data, verbose=False)
print(
    f"At the unseen occupations the accuracy is {tested['test/accuracy']:.3f}, and the measured gap "
    f"{tested['test/parity_gap']:.3f}. Without sampling noise, the gap is likely at most "
    f"{tested['test/true_gap_high']:.3f}."
)

rows = data.rows_of("Sales").sample(frac=1, random_state=0)
site = model.adapt(rows[:20], unlabelled=rows[20:2000].drop(columns="income"))
evidence = site.evaluate(rows[2000:])
print(evidence, "Closing one gap can open another:", evidence.gaps.round(3), sep="\n")
new = rows[2000:2008].drop(columns=["income", "sex"])
print(new[["age", "education", "hours-per-week"]].assign(prediction=site.predict(new), score=site.predict_proba(new)))
