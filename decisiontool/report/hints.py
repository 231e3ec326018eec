"""Hints on what to run when a view or a figure has no data. Commands are in backticks."""

LOG = "Import a log and learn from it with `decisiontool learn FILE`, or try `decisiontool demo`."
TRAIN = "Train a head with `decisiontool train`, or try `decisiontool demo`."
EVALUATE = "Evaluate the heads with `decisiontool eval --all`."
SEEDS = (
    "Train again with `decisiontool train --seed 1` and `--seed 2`, and evaluate the runs on "
    "labels with `decisiontool eval --all`, or with `decisiontool eval HEAD --data FILE`."
)
SIZES = "Train on fewer rows with `decisiontool train --n 500`, and run `decisiontool eval`."
FLIPS = (
    "Simulate this log again with `decisiontool log simulate DATASET --flip 0.2`, and train and "
    "evaluate there."
)
DECIDE = 'Make a decision with `decisiontool decide "some text"`.'
CASCADE = (
    "Send deferred cases to a language model with `decisiontool decide --llm-url URL --llm-model "
    "NAME`, or fit a policy on its log with `decisiontool learn FILE --max-disagreement 0.1`."
)
