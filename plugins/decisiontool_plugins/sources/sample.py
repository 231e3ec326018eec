"""1,050 model-written support messages over 14 queues, for trying the tool without a data set."""

from pathlib import Path

from decisiontool.data.sources import Source

SUPPORT_SAMPLE = Source(folder=Path(__file__).parent / "support_sample")
