"""Meta-train on ten occupations of the Adult census, and test on two that the model never saw."""

from pytorch_lightning import Trainer, seed_everything

from lightning_fairmeta import PDFM, EpisodicDataModule

seed_everything(0)
data = EpisodicDataModule("adult-occupation")
model = PDFM()
trainer = Trainer(enable_model_summary=False)
trainer.fit(model, data)
trainer.test(model, data)
